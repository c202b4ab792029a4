"""The .gpuviz file: its records, writing them, and trimming them to keep within `max_disk`."""
