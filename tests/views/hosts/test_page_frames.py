"""An exported page's frames are Python's, field for field, after the same random actions."""

import json
import random

import numpy as np
import pytest
import random_memory
from processes import ROOT
from screen import frame_in

import gpuviz
from gpuviz.analysis.blocks import timeline
from gpuviz.session.file import writer
from gpuviz.views.panels.memory.segment_shapes import MOST_SHAPES
from gpuviz.views.screen import Screen

pytestmark = pytest.mark.browser

DATA = ROOT / "tests/data"
PANELS = ["timeline", "segments", "owners", "pinned", "code"]
# Python is told the same through the same models. A list of pixels would take too long to send.
ACT = """([name, property, value]) => {
    const page = document.getElementById("gpuviz").gpuvizPage
    if (name) page.named(name).setv({[property]: value}, {check_eq: false})
    else page.set({[property]: value})
    const {picture} = page.scene()
    const pixels = (image) => new TextDecoder().decode(image)
    const frames = page.frames(true)
    frames.picture = picture ? {...picture.source, image: pixels(picture.source.image)} : null
    return JSON.stringify(frames, (_, value) => ArrayBuffer.isView(value) ? [...value] : value)
}"""
# Painting would take most of the time, and test_page_controls.py covers it. Colours depend on what was shown before.
START_AFRESH = """() => {
    const page = document.getElementById("gpuviz").gpuvizPage
    globalThis.gpuvizLibraries.get("page").then((Bokeh) => Bokeh.index.roots.forEach((view) => view.remove()))
    Object.assign(page, {draw() {}, palettes: {}, sampled: null})
}"""


def differences(page, python, path=""):
    """Whole numbers must be equal. Times in seconds may differ by rounding, which is far below a nanosecond."""
    if isinstance(python, dict) and isinstance(page, dict) and page.keys() == python.keys():
        return [found for name in python for found in differences(page[name], python[name], f"{path}.{name}")]
    if isinstance(python, list) and isinstance(page, list) and len(page) == len(python):
        pairs = enumerate(zip(page, python, strict=True)) if page != python else ()
        return [found for i, pair in pairs for found in differences(*pair, f"{path}[{i}]")][:3]
    if page == python or (isinstance(python, float) and isinstance(page, float | int) and abs(page - python) < 1e-11):
        return []
    return [f"{path}: the page has {page!r:.300}, and Python {python!r:.300}"]


def comparable(frames):
    """The Owners tab sorts its parts and layers itself. Pinned memory's curves are drawn once, at export."""
    owners = frames["owners"]
    for part in owners.get("made_of") or []:
        part["modules"].sort(key=str)
    for name, key in (("made_of", lambda part: part["role"]), ("layers", str)):
        (owners.get(name) or []).sort(key=key)
    curves = ("start", "end", "held", "in_use", "resident", "total", "shared", "limit")
    pinned = {name: value for name, value in frames["pinned"].items() if name not in curves}
    return {name: frames[name] for name in ("timeline", "segments", "owners", "code", "picture")} | {"pinned": pinned}


class Pair:
    def __init__(self, session, shown):
        self.shown, self.screen, self.seen = shown, Screen(session._run, PANELS), set()
        shown.page.wait_for_selector(".gpuviz-drawn")
        shown.page.evaluate(START_AFRESH)
        self.screen.focus.set(width=900)
        self.screen.draw(everything=True)
        self._models = {model.name: model for model in self.screen.root.references()}
        self.act(None, "width", 900)

    def model(self, name):
        return self._models[name]

    def python_frames(self):
        self.screen.draw(everything=True)
        frames = {panel: frame_in(self.model(f"{panel}-frame")) for panel in PANELS}
        data, picture = self.model("addresses").data, None
        if self.screen.focus.panes.get("segments") and "empty" not in frames["segments"] and len(data["image"]):
            picture = {name: column[0] for name, column in data.items()} | {
                "image": data["image"][0].tobytes().decode()
            }
        elif "empty" not in frames["segments"]:
            frames["segments"]["picture_narrowed"] = False  # It was drawn only because every tab was.
        return frames | {"picture": picture}

    def act(self, name, attribute, value):
        self.model(name).update(**{attribute: value}) if name else self.screen.focus.set(**{attribute: value})
        self.frames = comparable(json.loads(json.dumps(self.python_frames(), default=np.ndarray.tolist)))
        page = comparable(json.loads(self.shown.page.evaluate(ACT, [name, attribute, value])))
        if page["pinned"].get("as_of") is not None:  # The page holds only some moments, and says which one this is.
            page["pinned"] = self.frames["pinned"]
        assert not (found := differences(page, self.frames)), "\n".join([f"after {name}: {value}", *found])
        self.seen |= set(self._features())

    def _features(self):
        timeline, segments, owners = (self.frames[name] for name in PANELS[:3])
        yield from ["picture"] * bool(self.frames["picture"])
        yield from ["singles"] * bool((timeline.get("singles") or {}).get("summary"))
        yield from ["merged"] * bool("shapes" in segments and max(segments["shapes"]["count"]) > 1)
        yield from (name for name in ("pending", "buffers", "block") if segments.get(name))
        yield from ["line"] * (self.frames["code"].get("selected") is not None)
        yield from (name for name in ("made_of", "layers", "owner") if owners.get(name))

    def tell(self, source, **action):
        self.act(source, "tags", [json.dumps(action), random.random()])

    def choose(self, choose, name):
        model = self.model(name)
        if hasattr(model, "labels"):
            self.act(name, "active", choose.choice([i for i in range(len(model.labels)) if i != model.active]))
        elif others := [value for value, _ in model.options if value != model.value]:
            self.act(name, "value", choose.choice(others))

    def act_at_random(self, choose, kind):
        timeline, segments, owners = (self.frames[name] for name in PANELS[:3])
        scene = self.screen.scene
        start, end = float(scene.seconds(scene.start)), float(scene.seconds(min(scene.end, scene.latest)))
        somewhere = choose.uniform(start, end)
        if kind == "cursor":
            self.tell("extent", cursor=somewhere)
        elif kind == "zoom":
            length = (end - start) * choose.choice([1.5, 0.5, 0.1, 0.01])
            self.tell("extent", window=[somewhere - length / 2, somewhere + length / 2], cursor=somewhere)
        elif kind == "everything":
            self.tell("extent", everything=True)
        elif kind == "width":
            self.act(None, "width", choose.randint(200, 1600))
        elif kind == "single" and (summaries := (timeline.get("singles") or {}).get("summary")):
            self.tell("timeline-frame", single=choose.randrange(len(summaries)), x=somewhere)
        elif kind == "block" and "shapes" in segments:
            self.tell("segments-frame", block=choose.choice(segments["shapes"]["block"]), cursor=segments["cursor"])
        elif kind == "map" and "shapes" in segments:
            shown = [i for i in range(len(segments["segments"]["size"])) if choose.random() < 0.7]
            self.tell(
                "segments-frame", zoom={"left": (left := choose.random()), "right": left + 0.2, "segments": shown}
            )
        elif kind == "owner" and owners.get("owners"):
            self.tell("owners-frame", owner=choose.choice(owners["owners"])["number"], cursor=owners["cursor"])
        elif kind == "line" and (sources := self.frames["code"].get("sources")):
            line = choose.choice([line for line in self.frames["code"]["lines"] if line["peak"]])
            moved = {"cursor": line["peak_at"]} if choose.random() < 0.5 else {}
            self.tell("code-frame", file=choose.choice(sources)["file"], line=line["called"], **moved)
        elif kind == "oom" and (ooms := self.model("ooms").data["moment"]):
            self.tell("timeline-frame", cursor=choose.choice(ooms))
        elif kind in CHOICES:
            self.choose(choose, kind)

    def wander(self, seed, rounds):
        choose = random.Random(seed)
        for _ in range(rounds):
            for kind in choose.sample(KINDS, len(KINDS)):
                self.act_at_random(choose, kind)


CHOICES = ["stack-by", "segments-panes", "owners-panes", "device", "rank"]
KINDS = [*CHOICES, "stack-by", "oom", *["cursor", "zoom"] * 3, "everything", "width", "single", "block", "map", "owner"]
KINDS += ["line"]


@pytest.fixture
def pair(visit, tmp_path, monkeypatch):
    # Where a chunk is narrow on the screen, Python saves time with its coarse overview. A page has the blocks at hand.
    monkeypatch.setattr(timeline, "_needs_replay", lambda *_: True)
    monkeypatch.setattr(timeline, "LOADED_CHUNKS", 1000)

    def make(path):
        session = gpuviz.open(path)
        return Pair(session, visit(session.export(tmp_path / "a.html").as_uri()))

    return make


def some(default, others):
    return [*default, *(pytest.param(each, marks=pytest.mark.release) for each in others)]


@pytest.mark.parametrize("seed", some([0, 3], [1, 2, *range(4, 24)]))
def test_random_jobs(pair, tmp_path, monkeypatch, seed):
    if seed % 4 > 1:
        monkeypatch.setattr(writer, "CHUNK_EVENTS", 500)
    both = pair(random_memory.write(tmp_path / "run", seed, ranks=1 if seed % 2 else 2))
    both.wander(seed, 3)
    assert both.seen >= {"singles", "pending", "block", "owner", "line"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", some([0], range(1, 4)))
def test_more_blocks_than_shapes(pair, tmp_path, seed):
    both = pair(random_memory.write(tmp_path / "run", seed, count=300, crowd=MOST_SHAPES))
    both.act_at_random(random.Random(seed), "map")
    both.wander(seed, 1)
    assert "merged" in both.seen


RECORDINGS = sorted(str(path.relative_to(ROOT)) for path in [*DATA.rglob("*.gpuviz"), *ROOT.glob("notebooks/*.gpuviz")])
USUAL = ["tests/data/trained/llama-x5-oom.gpuviz"]


@pytest.mark.slow
@pytest.mark.parametrize("name", some(USUAL, [name for name in RECORDINGS if name not in USUAL]))
def test_real_recordings(pair, name):
    pair(ROOT / name).wander(0, 2)


SNAPSHOTS = ["train", "leak", "varlen", "varlen-wrapped", "fragmented_oom", "streams", "graphs-cpp-stacks"]
IMPORTED = [*(f"{name}.pickle" for name in SNAPSHOTS), "ddp-straggler", "hang", "fsdp"]


@pytest.mark.slow
@pytest.mark.parametrize("name", some(["fragmented_oom-expandable.pickle"], IMPORTED))
def test_real_snapshots(pair, h100, name):
    pair(h100 / name).wander(0, 2)


@pytest.mark.release
def test_a_real_training_job_with_shapes(pair, trained):
    pair(trained.path).wander(0, 2)
