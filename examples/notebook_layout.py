"""Two of gpuviz's views inside your own ipywidgets layout. In a notebook: %run examples/notebook_layout.py RECORDING"""

import sys

import ipywidgets
from IPython.display import display

import gpuviz

session = gpuviz.open(sys.argv[1], follow=True)
views = [gpuviz.show(session, views=[name]) for name in ("timeline", "findings")]
display(ipywidgets.VBox([ipywidgets.HTML("<h2>My training run</h2>"), *views]))
