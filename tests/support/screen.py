"""gpuviz's screen in headless Chromium, in any host, with every request to the outside blocked."""

import contextlib
import json
import os
import re
import shutil

from processes import missing, wait_until

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# Playwright's own routing would pass each of JupyterLab's hundreds of requests through Python.
OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]
EVIL = "</script><img src=x onerror=pwned=1>$$x$$@x"
_DOCUMENT = """([...document.querySelectorAll('.gpuviz-drawn')].at({index})?.gpuvizDocument
    ?? window.Bokeh?.documents[0])"""
# Nothing, until the plot is drawn and has stopped moving.
_POINT = """async ([name, x, y]) => {{
    const Bokeh = await (window.gpuvizLibraries?.values().next().value ?? window.Bokeh)
    const model = {document}?.get_model_by_name(name)
    const view = model && Bokeh.index.find_one(model)
    if (!view?.has_finished() || !view.frame.bbox.width) return null
    view.el.scrollIntoView({{block: "nearest"}})
    const place = () => {{
        const [{{left, top}}, {{bbox}}] = [view.el.getBoundingClientRect(), view.frame]
        return [left + bbox.left + x * bbox.width, top + bbox.top + y * bbox.height]
    }}
    const before = place()
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame)
    return String(place()) === String(before) ? before : null
}}"""


def frame_of(screen, panel):
    """The frame that Python last gave a panel of a gpuviz.views.screen.Screen. This needs no browser."""
    return frame_in(screen.root.select_one({"name": f"{panel}-frame"}))


def frame_in(source):
    data = source.data
    return json.loads(data["json"][0], object_hook=lambda d: data["arrays"][0][d["$array"]] if "$array" in d else d)


def frame_number(screen):
    return int(screen.page.locator(".gpuviz-drawn").last.get_attribute("data-frame"))


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None
    )
    with sync_playwright() as playwright:
        if not program and not shutil.which(playwright.chromium.executable_path):
            missing("Chromium")
        options = [*QUIET, *OFFLINE, "--disable-gpu"]  # emulating one is slower than drawing without
        yield playwright.chromium.launch(executable_path=program, args=options)


class Screen:
    SELECTOR = "body"

    def __init__(self, browser, inside, size=(1280, 900)):
        self.errors, self.outside, self._inside = [], [], inside
        self.page = page = browser.new_page(viewport={"width": size[0], "height": size[1]})
        page.set_default_timeout(45_000)
        page.on("request", self._note_request)
        page.on(
            "console",
            lambda message: "gpuviz" in message.text and message.type == "error" and self.errors.append(message.text),
        )
        page.on("pageerror", self._note_error)
        page.on("dialog", lambda dialog: dialog.accept())

    def _note_request(self, request):
        if request.url.startswith("http") and not request.url.startswith(self._inside):
            self.outside.append(request.url)

    def _note_error(self, error):
        # These are anywidget's, for a widget that was replaced at once, and Bokeh's, for an app that was stopped.
        if not re.search("Failed to initialize model|Still in CONNECTING state", str(error)):
            self.errors.append(error.stack or str(error))

    def close(self):
        self.page.close()

    def widget(self, index=-1):
        return self.page.locator(self.SELECTOR).nth(index)

    def model(self, name, expression, index=-1):
        """Evaluates `expression` on the Bokeh model of that name, called `m`."""
        model = f"{_DOCUMENT.format(index=index)}?.get_model_by_name({name!r})"
        return self.page.evaluate(f"((m) => m && {expression})({model})")

    def column(self, source, name, index=-1):
        return self.model(source, f"Array.from(m.data[{name!r}] ?? [])", index) or []

    def point(self, plot, x, y, index=-1):
        """Page coordinates of a place given as shares of the plot's width and height, from the top left."""
        script = _POINT.format(document=_DOCUMENT.format(index=index))
        return wait_until(lambda: self.page.evaluate(script, [plot, x, y]))

    def block(self, size):
        """Page coordinates of the middle of a live block of that size in the segment map."""
        names = ("state", "size", "left", "right", "top", "bottom")
        blocks = zip(*(self.column("segment-blocks", name) for name in names), strict=True)
        left, right, top, bottom = next(block[2:] for block in blocks if block[:2] == (0, size))
        return self.point(
            "segment-map", (left + right) / 2, (top + bottom) / 2 / self.model("segment-map", "m.y_range.start")
        )

    def drag(self, plot, start, end):
        start, end = self.point(plot, start, 0.6), self.point(plot, end, 0.6)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.wait_for_timeout(400)  # as a person may
        self.page.mouse.move(*end, steps=4)
        self.page.mouse.up()

    def export(self, choice, index=-1):
        self.widget(index).locator("select", has_text="Export").select_option(label=choice)
        self.press("Download", index)

    def press(self, label, index=-1):
        self.widget(index).locator("button").get_by_text(label, exact=True).filter(visible=True).first.click()
