"""The widget's two ends with no Jupyter between them: widgets/host.js in a page, and a `Link` that the test steps."""

import base64
import json

from processes import wait_until
from screen import Screen

from gpuviz.views.drawing import style
from gpuviz.views.sync.link import Link

_START = """async ([source, css]) => {
    const {default: make} = await import(URL.createObjectURL(new Blob([source], {type: "text/javascript"})))
    window.widgets = {}
    window.addWidget = (key) => {
        const [listeners, outbox, widget] = [[], [], make()]
        const model = {
            get: (name) => ({key, css, bokeh: "test"})[name], send: (message) => outbox.push(message),
            on: (_, listener) => listeners.push(listener), off: () => {},
        }
        const el = Object.assign(document.createElement("div"), {id: key})
        widget.initialize({model})
        widgets[key] = {listeners, outbox, el, mount: () => widgets[key].close = widget.render({model, el: document.body.appendChild(el)})}
    }
}"""  # noqa: E501
_EXCHANGE = """async ([key, messages]) => {
    const {listeners, outbox} = widgets[key]
    for (const [message, buffers] of messages) {
        const views = buffers.map((text) => new DataView(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer))
        for (const listener of listeners) listener(message, views)
    }
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame)
    return JSON.stringify(outbox.splice(0))
}"""
# What a user can read, with the state of each control.
_TEXT = """(key) => {
    const read = (node) => {
        if (node.nodeType === Node.TEXT_NODE) return node.data
        if (!node.checkVisibility?.() || node.tagName === "STYLE" || node.matches(".bk-Tooltip")) return ""
        if (node.tagName === "SELECT") return `[${node.selectedOptions[0]?.text}]`
        const text = [...(node.shadowRoot ?? node).childNodes].map(read).join(" ")
        return node.matches("button.bk-active, [aria-selected=true]") ? `[${text}]` : text
    }
    return read(widgets[key].el).replace(/\\s+/g, " ")
}"""


class BarePage(Screen):
    SELECTOR = ".gpuviz-drawn"

    def __init__(self, browser, size):
        super().__init__(browser, "blob:", size)
        self.page.evaluate(_START, [style.scripts("view.js", "host.js"), style.asset("host.css")])


class BareWidget:
    def __init__(self, page, key, screen, *, mounted=True):
        self._page, self._key, self._sent = page.page, key, []
        self.link = Link(screen.viewer.run, screen, lambda message, buffers: self._sent.append((message, buffers)))
        self._page.evaluate("(key) => addWidget(key)", key)
        if mounted:
            self.mount()

    def mount(self):
        self._page.evaluate("(key) => { widgets[key].mount() }", self._key)

    def close(self):
        self._page.evaluate("(key) => { widgets[key].close(); widgets[key].el.remove() }", self._key)

    def exchange(self, *, kernel_is_busy=False):
        """Pass messages both ways once. A busy kernel hears nothing. Returns whether any were passed."""
        sent, self._sent = self._sent, []
        encoded = [(message, [base64.b64encode(each).decode() for each in buffers]) for message, buffers in sent]
        received = json.loads(self._page.evaluate(_EXCHANGE, [self._key, encoded]))
        self.link._inbox.extend((message, True) for message in received if not kernel_is_busy)
        self.link._drawn_at = 0  # Its next frame is due at once.
        self.link.step()
        assert not self.link.closed
        return bool(sent or received or self._sent)

    def settle(self):
        wait_until(lambda: not self.exchange() and self.text() and "Drawing" not in self.text())

    def text(self):
        return self._page.evaluate(_TEXT, self._key).removeprefix("gpuviz: starting …")
