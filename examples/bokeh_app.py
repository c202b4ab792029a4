"""gpuviz's timeline and owners inside your own Bokeh app.

bokeh serve --show examples/bokeh_app.py --args RECORDING
"""

import sys

from bokeh.io import curdoc
from bokeh.layouts import column
from bokeh.models import Div

import gpuviz

session = gpuviz.open(sys.argv[1], follow=True)
views = gpuviz.layout(session, curdoc(), views=["timeline", "owners"])
curdoc().add_root(column(Div(text="<h2>My training run</h2>"), views, sizing_mode="stretch_width"))
