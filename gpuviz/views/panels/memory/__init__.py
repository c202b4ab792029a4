"""The panels about one device's memory."""
