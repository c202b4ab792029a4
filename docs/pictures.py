"""Takes the manual's pictures, of the widget in a real JupyterLab. `make pictures` runs this.

They show the recordings in examples/guide/recordings, so they need no GPU.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests/support"))

from lab import Notebook, Server  # noqa: E402
from screen import chromium, frame_number  # noqa: E402

# A copy gets most of the recording, and then a heartbeat twice a second. So the widget follows a running job.
PLAYBACK = """
import pathlib, threading, time, gpuviz
from gpuviz.session.file import records
source, copy = pathlib.Path("{name}"), pathlib.Path("live/{name}")
played = list(records.RecordFile(source).records(records.PREAMBLE.size, int(source.stat().st_size * 0.85)))
beat = records.frame(*[each for each in played if each.kind == records.BEAT][-1][:2])
copy.parent.mkdir()
file = copy.open("wb", buffering=0)
file.write(source.read_bytes()[: played[-1].end])
def keep_beating():
    while file.write(beat):
        time.sleep(0.5)
threading.Thread(target=keep_beating, daemon=True).start()
gpuviz.open(copy, follow=True)
"""


class Picture(NamedTuple):
    recording: str
    buttons: tuple[str, ...] = ()
    is_live: bool = False


PICTURES = {
    "live": Picture("leak.gpuviz", is_live=True),
    "first-look": Picture("train.gpuviz", ("One step",)),
    "full": Picture("full.gpuviz", ("Variables",)),
    "out-of-memory": Picture("oom.gpuviz", ("Findings",)),
    "leak": Picture("leak.gpuviz", ("Owners",)),
    "host-leak": Picture("host_leak.gpuviz", ("Show",)),
    "idle": Picture("idle.gpuviz", ("Steps",)),
    "late": Picture("late", ("Collectives",)),
    "hang": Picture("hang", ("Collectives",)),
    "cluster": Picture("late", ("Steps", "All ranks")),
}


def wait_until_still(notebook: Notebook) -> None:
    before = None
    for _ in range(5):  # A live widget never stops.
        notebook.page.wait_for_timeout(1500)
        if before == (before := frame_number(notebook)):
            return


def take(notebook: Notebook, cell: int, picture: Picture, file: Path) -> None:
    notebook.run(cell)
    notebook.point("timeline", 0.5, 0.5)
    for label in picture.buttons:
        wait_until_still(notebook)
        notebook.widget().locator("button").filter(has_text=re.compile(f"^{label}(?! all)"), visible=True).first.click()
    notebook.page.mouse.move(0, 0)
    wait_until_still(notebook)
    notebook.widget().screenshot(path=file)
    notebook.command("notebook:clear-all-cell-outputs")


def main(names: list[str]) -> None:
    pictures = {name: PICTURES[name] for name in names or PICTURES}
    code = {False: "import gpuviz\ngpuviz.open('{name}')", True: PLAYBACK}
    cells = [code[each.is_live].format(name=each.recording) for each in pictures.values()]
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server, chromium() as browser:
        shutil.copytree(ROOT / "examples/guide/recordings", server.root, dirs_exist_ok=True)
        notebook = Notebook(browser, server, server.add_notebook(cells, {}), size=(1280, 2000))
        for cell, (name, picture) in enumerate(pictures.items()):
            take(notebook, cell, picture, ROOT / f"docs/pictures/{name}.png")


if __name__ == "__main__":
    main(sys.argv[1:])
