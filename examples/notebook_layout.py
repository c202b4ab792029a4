"""Two of gpuviz's views inside your own ipywidgets layout. In a notebook: %run examples/notebook_layout.py RECORDING"""

import sys

import ipywidgets
from IPython.display import display

import gpuviz

session = gpuviz.open(sys.argv[1], follow=True)
# Views that one cell makes share a cursor, and only the first has the header.
views = [gpuviz.show(session, views=[name]) for name in ("timeline", "findings")]
display(ipywidgets.VBox([ipywidgets.HTML("<h2>My training run</h2>"), *views]))
