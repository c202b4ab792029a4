"""The screen, one Bokeh view a file, and the hosts that show it."""
