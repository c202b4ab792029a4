"""Why a GPU is idle: the host's copies and waits, beside the driver's utilisation."""
