"""The Bokeh parts that panels are built from."""
