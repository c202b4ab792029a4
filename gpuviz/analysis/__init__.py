"""Plain functions from a recording to tables and figures. No Bokeh, no torch."""
