// Shows a Bokeh document and keeps it in step with Python. The other end is gpuviz/views/sync/link.py.
// host.js and dashboard.js each extend View with `send` and `sendGreeting`, and pass what arrives to `receive`.

const bytes = (view) => view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength)
const bufferMap = (parts, [{buffer, byteOffset: at}]) =>
  new Map(parts.map(([id, size]) => [id, buffer.slice(at, (at += size))]))
const randomId = () => Math.random().toString(36).slice(2)
const painted = () => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))

// Python sends BokehJS once for each page. It gets its own namespace, since the notebook may use another version.
const libraries = (globalThis.gpuvizLibraries ??= new Map())

async function evaluate(gzipped) {
  const source = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"))
  const namespace = {}
  new Function(await new Response(source).text()).call(namespace)
  return namespace.Bokeh
}

function keepLibrary(version, message, buffers) {
  if (message.kind === "library" && !libraries.has(version)) libraries.set(version, evaluate(bytes(buffers[0])))
}

class View {
  constructor(element, version, siblings) {
    Object.assign(this, {element, version, siblings, id: randomId(), queue: Promise.resolve()})
    this.notice = Object.assign(document.createElement("div"), {className: "gpuviz-notice", role: "status"})
    this.screen = Object.assign(document.createElement("div"), {
      className: "gpuviz-screen",
      textContent: "gpuviz: starting …",
    })
    element.replaceChildren(this.notice, this.screen)
  }

  // Asks for the whole document.
  greet() {
    this.greeted = true
    this.sendGreeting({kind: "hello", view: this.id, greeting: randomId(), library: !libraries.has(this.version)})
  }

  receive(message, buffers) {
    keepLibrary(this.version, message, buffers)
    if (message.kind === "restart") this.greet()
    if (message.kind === "stopped") this.suspend(`This view has stopped updating: ${message.cause}`)
    this.later(async () => {
      if (message.kind === "document" && (message.view === this.id || !this.document)) await this.show(message, buffers)
      if (message.kind === "patch" && this.document) this.patch(message, buffers)
    })
  }

  later(work) {
    this.queue = this.queue.then(() => this.closed || work()).catch((error) => console.error("gpuviz:", error))
  }

  async show(message, buffers) {
    const Bokeh = await libraries.get(this.version)
    if (!Bokeh) return
    this.screen.style.minHeight = `${this.screen.offsetHeight}px` // Otherwise the page would scroll while it is empty.
    this.clear()
    this.screen.replaceChildren()
    const {Document} = Bokeh.require("document")
    const document = Document.from_json(JSON.parse(message.json), [], bufferMap(message.parts, buffers))
    Object.assign(this, {Bokeh, document, frame: message.frame, greeted: false})
    this.onControl ||= message.view === this.id && message.control
    document.on_change((event) => this.changed(event.events ?? [event]), true)
    this.views = await Bokeh.require("embed/standalone").add_document_standalone(document, this.screen)
    // The notebook cannot see the search box inside the shadow root, and would take its keys for shortcuts.
    for (const root of this.screen.children) root.setAttribute("data-lm-suppress-shortcuts", "")
    this.screen.style.minHeight = this.notice.textContent = ""
    this.screen.inert = false
    this.element.gpuvizDocument = document
    this.element.dataset.frame = message.frame
    this.element.classList.add("gpuviz-drawn")
  }

  // Python cannot be reached. The last frame stays, but takes no input until the next document comes.
  suspend(reason) {
    this.later(() => {
      if (this.notice.textContent !== reason) this.notice.textContent = reason
      if (!this.document) this.screen.replaceChildren()
      this.screen.inert = true
      this.document?.get_model_by_name("pulse")?.setv({data: {beat: [-1]}}, {sync: false})
    })
  }

  patch(message, buffers) {
    if (message.frame <= this.frame) return
    const isNext = message.frame === this.frame + 1
    if (!isNext && !this.greeted) this.greet() // A frame was lost, so ask for everything.
    if (!isNext && this.screen.inert) return
    this.frame = message.frame
    this.element.dataset.frame = message.frame
    painted().then(() => this.closed || this.send({kind: "ack", frame: message.frame}))
    this.document.apply_json_patch(JSON.parse(message.json), bufferMap(message.parts, buffers))
  }

  changed(events) {
    const ours = events.filter((event) => event.sync)
    if (!ours.length) return
    this.document._new_models?.clear() // gpuviz/views/drawing/bokeh_internals.py says why.
    const patch = this.document.create_json_patch(ours)
    this.send({kind: "patch", patch})
    const shared = patch.events.filter((event) => event.kind === "ModelChanged" && !/^(inner|outer)_/.test(event.attr))
    for (const sibling of this.siblings) if (sibling !== this) sibling.document?.apply_json_patch({events: shared})
  }

  clear() {
    if (!this.document) return
    this.views?.clear()
    const index = this.Bokeh.documents.indexOf(this.document)
    if (index >= 0) this.Bokeh.documents.splice(index, 1)
    this.document = this.views = this.element.gpuvizDocument = null
  }
}
