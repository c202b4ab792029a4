"""gpuviz's timeline and segment map inside your own Panel app.

panel serve --show examples/panel_app.py --args RECORDING
"""

import sys

import panel

import gpuviz

session = gpuviz.open(sys.argv[1], follow=True)
views = gpuviz.layout(session, panel.state.curdoc, views=["timeline", "segments"])
title = panel.pane.HTML("<h2>My training run</h2>")
panel.Column(title, panel.pane.Bokeh(views), sizing_mode="stretch_width").servable()
