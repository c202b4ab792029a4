"""gpuviz's timeline and segment map inside your own Panel app.

panel serve --show examples/panel_app.py --args RECORDING
"""

import sys

import panel

import gpuviz

session = gpuviz.open(sys.argv[1], follow=True)
views = gpuviz.layout(session, panel.state.curdoc, views=["timeline", "segments"])
panel.Column("## My training run", panel.pane.Bokeh(views), sizing_mode="stretch_width").servable()
