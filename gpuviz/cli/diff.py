"""`gpuviz diff`."""

import json

from gpuviz import api
from gpuviz.analysis.report.diff import render

from .arguments import AsJson, RecordingPath


def diff(a: RecordingPath, b: RecordingPath, as_json: AsJson = False) -> None:
    """Print which lines and modules account for the change in peak from A to B."""
    changes = api.diff(a, b)
    print(json.dumps(changes.to_pylist(), indent=2) if as_json else render(changes))
