"""gpuviz's screen in headless Chromium, in any host, with every request to the outside blocked."""

import contextlib
import os
import shutil

from processes import missing

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_DOCUMENT = """([...document.querySelectorAll('.gpuviz-drawn')].at({index})?.gpuvizDocument
    ?? window.Bokeh?.documents[0])"""
_POINT = """([name, x, y]) => {{
    const model = {document}.get_model_by_name(name)
    const library = Promise.resolve(window.gpuvizLibraries?.values().next().value ?? window.Bokeh)
    const view = library.then((Bokeh) => Bokeh.index.find_one(model))
    return view.then(({{el, frame}}) => {{
        el.scrollIntoView({{block: "nearest"}})
        const {{left, top}} = el.getBoundingClientRect()
        return [left + frame.bbox.left + x * frame.bbox.width, top + frame.bbox.top + y * frame.bbox.height]
    }})
}}"""


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None
    )
    with sync_playwright() as playwright:
        if not program and not shutil.which(playwright.chromium.executable_path):
            missing("Chromium")
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


class Screen:
    SELECTOR = "body"

    def __init__(self, browser, inside, size=(1280, 900), **options):
        self.errors, self.outside = [], []
        self.page = page = browser.new_page(viewport={"width": size[0], "height": size[1]}, **options)
        page.set_default_timeout(45_000)
        page.route(
            lambda url: url.startswith("http") and not url.startswith(inside),
            lambda route: (self.outside.append(route.request.url), route.abort()),
        )
        page.on(
            "console",
            lambda message: "gpuviz" in message.text and message.type == "error" and self.errors.append(message.text),
        )
        page.on("pageerror", self._note_error)
        page.on("dialog", lambda dialog: dialog.accept())

    def _note_error(self, error):
        if "Failed to initialize model" not in str(error):  # anywidget's, for a widget that was replaced at once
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
        return self.page.evaluate(_POINT.format(document=_DOCUMENT.format(index=index)), [plot, x, y])

    def drag(self, plot, start, end):
        self.page.mouse.move(*self.point(plot, start, 0.6))
        self.page.mouse.down()
        self.page.mouse.move(*self.point(plot, end, 0.6), steps=4)
        self.page.mouse.up()

    def press(self, label, index=-1):
        self.widget(index).locator("button, .bk-tab").get_by_text(label, exact=True).filter(visible=True).first.click()
