"""Takes the manual's pictures, of the widget in a real JupyterLab. `make pictures` runs this.

They show the recordings in examples/guide/recordings, so they need no GPU.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from PIL import Image

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests/support"))

from lab import Notebook, Server  # noqa: E402
from screen import chromium, frame_number  # noqa: E402

# The file grows as it did while the job ran, so the widget is live. It stops short of the end, and so stays running.
PLAYBACK = """
import pathlib, threading, time, gpuviz
whole, copy = pathlib.Path("{name}").read_bytes(), pathlib.Path("live/{name}")
def play(length=int(len(whole) * 0.8)):
    with copy.open("ab", buffering=0) as file:
        for at in range(length, len(whole) - 1000, 40):
            file.write(whole[at : at + 40])
            time.sleep(0.5)
copy.parent.mkdir(exist_ok=True)
copy.write_bytes(whole[: int(len(whole) * 0.8)])
threading.Thread(target=play, daemon=True).start()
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
    "out-of-memory": Picture("oom.gpuviz", ("Findings (1)",)),
    "leak": Picture("leak.gpuviz", ("Code",)),
    "host-leak": Picture("host_leak.gpuviz", ("Host",)),
    "idle": Picture("idle.gpuviz", ("Steps",)),
    "late": Picture("late", ("Collectives",)),
    "hang": Picture("hang", ("Collectives",)),
    "cluster": Picture("late", ("Steps",)),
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
        notebook.widget().locator("button").filter(has_text=label, visible=True).first.click()
    notebook.page.mouse.move(0, 0)
    wait_until_still(notebook)
    notebook.widget().screenshot(path=file)
    Image.open(file).convert("RGB").quantize(dither=Image.Dither.NONE).save(file, optimize=True)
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
