"""After any actions, and whatever the recording does meanwhile, the screen equals a fresh view of that recording."""

import dataclasses
import json
import math
import random

import numpy as np
import pytest
from bare_widget import BarePage, BareWidget
from bokeh import events, models
from growing import GrowingJob
from processes import wait_until

import gpuviz
from gpuviz.analysis.attribution import roles
from gpuviz.views import palette
from gpuviz.views.screen import Screen
from gpuviz.views.state import refreshing, viewer
from gpuviz.views.state.refreshing import Progress, Refreshed

pytestmark = pytest.mark.filterwarnings("error::bokeh.util.warnings.BokehUserWarning")


@pytest.fixture(autouse=True)
def with_no_memory(monkeypatch, small_chunks):
    """Three things depend on the past by design.

    A line keeps its colour, an owner keeps its usual role, and costly results are renewed in turns.
    """
    monkeypatch.setattr(roles.Roles, "_learn", lambda *_: None)
    monkeypatch.setattr(palette.Palette, "assign", _assign_in_order)
    monkeypatch.setattr(viewer, "FINDINGS_SHARE", math.inf)
    monkeypatch.setattr(viewer, "FORECAST_SHARE", math.inf)


def _assign_in_order(colours, groups):
    if not colours.is_fixed:
        colours.slots = {group: slot for slot, group in enumerate(groups)}


def watch(folder, focus=None):
    """A new screen of a newly opened recording. It is given only the choices in `focus`."""
    screen = Screen(gpuviz.open(folder, follow=True)._run)
    if focus:
        vars(screen.focus).update(vars(dataclasses.replace(focus, listeners=[])))
    return screen


def draw(screen):
    screen.viewer.run.catch_up()
    screen.draw()


def named(screen, name):
    return screen.root.select_one({"name": name})


def frame_of(screen, panel):
    data = named(screen, f"{panel}-frame").data
    return json.loads(
        data["json"][0], object_hook=lambda d: data["arrays"][0][d["$array"]].tolist() if "$array" in d else d
    )


def visible(model):
    """The elements that are on the screen. The browser hides the content of a panel whose frame is empty."""
    if model.visible:
        yield model
        is_empty = any('"empty"' in "".join(each.obj.data["json"]) for each in model.elements)
        for child in [] if is_empty else getattr(model, "children", ()):
            yield from visible(child)


def picture(screen):
    """Everything that Python has told the browser to show."""
    found = []
    for model in visible(screen.root):
        found.append([getattr(model, name, None) for name in ("name", "label", "labels", "active", "value", "options")])
        sources = [each.obj for each in model.elements] + [each.data_source for each in getattr(model, "renderers", ())]
        for source in sources:
            columns = {
                name: values[0] if name == "arrays" and values else values for name, values in source.data.items()
            }
            found.append(
                {
                    name: [np.asarray(each).tobytes() for each in values]
                    for name, values in columns.items()
                    if name != "json"
                }
            )
            found.append(columns.get("json"))
        if isinstance(model, models.Plot):
            found.append([model.x_range.start, model.x_range.end, model.y_range.start, model.y_range.end])
    return found


def act(screen, panel, **action):
    named(screen, f"{panel}-frame").tags = [json.dumps(action), random.random()]


def use_a_control(screen, choose):
    """Do one thing to a visible control, as the browser would."""
    scene, shown = screen.scene, list(visible(screen.root))
    model = choose.choice(
        [
            each
            for each in shown
            if isinstance(each, models.Plot | models.AbstractButton | models.Select | models.RadioButtonGroup)
        ]
    )
    x0, x1 = sorted(choose.uniform(scene.seconds(scene.start), scene.seconds(scene.end)) for _ in range(2))
    cursor = scene.cursor - scene.origin
    if isinstance(model, models.Select):
        model.value = choose.choice(model.options)[0]
    elif isinstance(model, models.RadioButtonGroup):
        model.active = choose.randrange(len(model.labels))
    elif isinstance(model, models.Toggle):
        model.active = not model.active
    elif isinstance(model, models.Button):
        model._trigger_event(events.ButtonClick(model))
    elif model.name == "segment-map":
        act(screen, "segments", block=choose.choice([None, *range(8)]), cursor=cursor)
    elif model.name == "flame-graph":
        act(screen, "owners", owner=choose.choice([None, 1, 5, 9]), cursor=cursor)
    else:
        tap, zoom = events.Tap(model, x=x0, y=choose.randrange(2)), events.RangesUpdate(model, x0=x0, x1=x1)
        model._trigger_event(choose.choice([tap, tap, zoom, events.DoubleTap(model)]))
    return model.name or model.label if isinstance(model, models.Button) else model.name


def move_the_job_on(job, folder, choose):
    if job.ended or choose.random() < 0.08:
        job = GrowingJob(folder, choose, ranks=choose.choice([1, 2]))
    job.run_cell(idle=choose.choice([0, 0, 5, 90]), oom=choose.random() < 0.25)
    if choose.random() < 0.15:
        job.end(choose.choice([None, "ValueError: bad sample"]))
    return job


@pytest.mark.parametrize("seed", [pytest.param(n, marks=() if n in (0, 7) else pytest.mark.release) for n in range(60)])
def test_after_random_actions_the_frames_equal_those_of_a_fresh_view(tmp_path, seed):
    choose, done = random.Random(seed), []
    (job := GrowingJob(tmp_path, choose)).run_cell()
    draw(screen := watch(tmp_path))
    for _ in range(8):
        for _ in range(6):
            if choose.random() < 0.25:
                job = move_the_job_on(job, tmp_path, choose)
                done.append("the job moved on")
            else:
                done.append(use_a_control(screen, choose))
            draw(screen)
        draw(fresh := watch(tmp_path, screen.focus))
        assert picture(screen) == picture(fresh), done


@pytest.mark.browser
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.release) for n in range(1, 5))])
def test_after_random_clicks_the_page_reads_as_a_fresh_view_does(browser, tmp_path, seed):
    choose, page = random.Random(seed), BarePage(browser, (900, 800))
    (job := GrowingJob(tmp_path, choose)).run_cell()
    (widget := BareWidget(page, "old", screen := watch(tmp_path))).settle()
    for step in range(12):
        if step % 4 == 1:
            job.run_cell(idle=30, oom=True) if step == 1 else (job := move_the_job_on(job, tmp_path, choose))
        else:
            targets = page.widget(0).locator("button, .owner, .bk-events").filter(visible=True)
            target = targets.nth(choose.randrange(targets.count()))
            target.click(force=True)
        widget.settle()
    (fresh := BareWidget(page, "fresh", watch(tmp_path, screen.focus))).settle()
    assert widget.text() == fresh.text() and not page.errors
    page.close()


def test_a_pause_holds_for_every_device_and_show_still_works(tmp_path):
    (job := GrowingJob(tmp_path, random.Random(0))).run_cell()
    then = {(each["rank"], each["device"]): each for each in gpuviz.open(tmp_path).report()["devices"]}
    draw(screen := watch(tmp_path))
    named(screen, "pause").active = True
    job.run_cell(oom=True)
    for rank, device in ((0, 1), (1, 0), (1, 1)):
        named(screen, "rank").value, named(screen, "device").value = str(rank), str(device)
        draw(screen)
        header, expected = frame_of(screen, "header"), then[rank, f"cuda:{device}"]
        assert header["paused"] and header["totals"][:2] == [
            ["allocated", expected["allocated"]],
            ["peak", expected["peak_allocated"]],
        ]
    assert named(screen, "tabs").labels[-1] == "Findings (1)"
    (show := named(screen, "show-finding"))._trigger_event(events.ButtonClick(show))
    draw(screen)
    assert screen.scene.cursor == screen.scene.findings[0].time and frame_of(screen, "header")["paused"]


def test_roles_at_a_pinned_cursor_follow_what_later_events_show(tmp_path):
    (job := GrowingJob(tmp_path, random.Random(0), ranks=1)).run_cell()
    draw(screen := watch(tmp_path))
    screen.focus.set(cursor=job.now, stack_by="role")
    draw(screen)
    before = frame_of(screen, "segments")["shapes"]["slot"]
    job.churn(60)
    draw(screen)
    draw(fresh := watch(tmp_path, screen.focus))
    assert before != frame_of(screen, "segments")["shapes"]["slot"] == frame_of(fresh, "segments")["shapes"]["slot"]


def test_every_part_follows_a_job_that_is_run_again(tmp_path):
    (job := GrowingJob(tmp_path, choose := random.Random(0))).run_cell(oom=True)
    job.end("torch.OutOfMemoryError: CUDA out of memory")
    draw(screen := watch(tmp_path))
    assert "Rank 0 (and then rank 1) failed: torch.OutOfMemoryError" in frame_of(screen, "header")["problems"][1]
    screen.focus.set(window=(job.now - 10**7, job.now), cursor=job.now - 10**6, owner=3, paused_at=job.now)
    (again := GrowingJob(tmp_path, choose)).run_cell()
    draw(screen)
    draw(fresh := watch(tmp_path))
    assert picture(screen) == picture(fresh) and not screen.scene.findings
    again.run_cell(oom=True)
    draw(screen)
    assert screen.scene.findings[0].time > job.now and frame_of(screen, "header")["state"] == "running"


def test_a_what_if_verdict_follows_the_recording(tmp_path):
    (job := GrowingJob(tmp_path, random.Random(0), ranks=1)).run_cell()
    draw(screen := watch(tmp_path))
    named(screen, "device").value, named(screen, "what-if").value = "1", "max_split_size_mb:128"
    verdicts = []
    for _ in range(2):
        draw(screen)
        verdicts.append(frame_of(screen, "timeline")["prediction"]["verdict"])
        job.run_cell(oom=True)
    assert verdicts == ["fits", "out of memory"]


def test_a_costly_result_says_how_old_it_is_and_never_misses_a_milestone(monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr(refreshing.time, "thread_time", lambda: next(clock) / 100)
    result = Refreshed(share=1e-9)
    steps = [(1, "a", False), (2, "a", False), (3, "oom", False), (4, "oom", False), (5, "oom", True)]
    answers = [result.get("q", Progress(time, time, *rest), lambda time=time: time) for time, *rest in steps]
    assert answers == [(1, None), (1, 1), (3, None), (3, 3), (5, None)]


@pytest.mark.browser
def test_a_view_that_mounts_late_is_drawn_though_the_kernel_hears_nothing(browser, tmp_path):
    GrowingJob(tmp_path, random.Random(0)).run_cell()
    page = BarePage(browser, (900, 800))
    widget = BareWidget(page, "late", watch(tmp_path), mounted=False)
    widget.link._heard_at -= 600
    for pushes in range(5):
        widget.link._pushed_at -= 60
        widget.exchange(kernel_is_busy=True)
        if pushes == 3:
            widget.mount()
    wait_until(lambda: [widget.exchange(kernel_is_busy=True)] and "allocated" in widget.text())
    page.close()
