"""One file for each panel, or part of one. It builds the panel's Bokeh models and works out its frames."""
