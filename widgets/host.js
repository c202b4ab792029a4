// Shows a Bokeh document in an anywidget and keeps it in step with the kernel. The other end is gpuviz/views/sync/link.py.

const bytes = (view) => view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength)
const bufferMap = (parts, [{buffer, byteOffset: at}]) => new Map(parts.map(([id, size]) => [id, buffer.slice(at, at += size)]))
const randomId = () => Math.random().toString(36).slice(2)
const painted = () => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))

// The kernel sends BokehJS once for each page. It gets its own namespace, since the notebook may use another version.
const libraries = (globalThis.gpuvizLibraries ??= new Map())

async function evaluate(gzipped) {
  const source = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"))
  const namespace = {}
  new Function(await new Response(source).text()).call(namespace)
  return namespace.Bokeh
}

function keepLibrary(model, message, buffers) {
  const version = model.get("bokeh")
  if (message.kind === "library" && !libraries.has(version)) libraries.set(version, evaluate(bytes(buffers[0])))
}

// Widget messages wait behind a running cell. The control channel has a thread of its own.
function sendOnControlChannel(model, data) {
  const kernel = model.get("control") && model.widget_manager?.kernel
  if (!kernel?.sendControlMessage) return false
  const header = {
    msg_id: randomId(), msg_type: "gpuviz_message", version: "5.3",
    session: kernel.clientId, username: kernel.username, date: new Date().toISOString(),
  }
  const content = {widget: model.get("key"), data}
  const message = {channel: "control", header, parent_header: {}, metadata: {}, content, buffers: []}
  try {
    kernel.sendControlMessage(message, false, true).dispose()  // No reply will come.
    return true
  } catch {
    return false
  }
}

class View {
  constructor(model, element, siblings) {
    Object.assign(this, {model, element, siblings, id: randomId(), queue: Promise.resolve()})
    this.version = model.get("bokeh")
    // The picture that is saved with the notebook is redundant while the widget is drawn.
    const picture = `.gpuviz-picture-${model.get("key")}`
    const textContent = `${picture}, .jp-OutputArea-child:has(${picture}) { display: none }`
    this.hidePicture = Object.assign(document.createElement("style"), {textContent})
  }

  send(data) {
    if (!(this.model.get("control") && this.onControl && sendOnControlChannel(this.model, data))) this.model.send(data)
  }

  greet() {
    const hello = {kind: "hello", view: this.id, greeting: randomId(), library: !libraries.has(this.version)}
    this.greeted = true
    sendOnControlChannel(this.model, hello)
    this.model.send(hello)
  }

  receive(message, buffers) {
    keepLibrary(this.model, message, buffers)
    if (message.kind === "restart") this.greet()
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
    this.clear()
    this.element.replaceChildren()
    const {Document} = Bokeh.require("document")
    const document = Document.from_json(JSON.parse(message.json), [], bufferMap(message.parts, buffers))
    Object.assign(this, {Bokeh, document, frame: message.frame, greeted: false})
    this.onControl ||= message.view === this.id && message.control
    document.on_change((event) => this.changed(event.events ?? [event]), true)
    this.views = await Bokeh.require("embed/standalone").add_document_standalone(document, this.element)
    // The notebook cannot see the search box inside the shadow root, and would take its keys for shortcuts.
    for (const root of this.element.children) root.setAttribute("data-lm-suppress-shortcuts", "")
    this.element.gpuvizDocument = document
    this.element.classList.add("gpuviz-drawn")
    window.document.head.append(this.hidePicture)
  }

  // The header shows at once that nothing more will come, without waiting to miss its pulse.
  kernelEnded() {
    this.document?.get_model_by_name("pulse")?.setv({data: {beat: [-1]}}, {sync: false})
  }

  patch(message, buffers) {
    if (message.frame <= this.frame) return
    if (message.frame > this.frame + 1 && !this.greeted) this.greet()  // A frame was lost, so ask for everything.
    this.frame = message.frame
    this.element.dataset.frame = message.frame
    painted().then(() => this.closed || this.send({kind: "ack", frame: message.frame}))
    this.document.apply_json_patch(JSON.parse(message.json), bufferMap(message.parts, buffers))
  }

  changed(events) {
    const ours = events.filter((event) => event.sync)
    if (!ours.length) return
    this.document._new_models?.clear()  // gpuviz/views/bokeh_internals.py says why.
    const patch = this.document.create_json_patch(ours)
    this.send({kind: "patch", patch})
    const shared = patch.events.filter((event) => event.kind === "ModelChanged" && !/^(inner|outer)_/.test(event.attr))
    for (const sibling of this.siblings) if (sibling !== this) sibling.document?.apply_json_patch({events: shared})
  }

  clear() {
    if (!this.document) return
    this.hidePicture.remove()
    this.views?.clear()
    const index = this.Bokeh.documents.indexOf(this.document)
    if (index >= 0) this.Bokeh.documents.splice(index, 1)
    this.document = this.views = this.element.gpuvizDocument = null
  }
}

export default () => {
  const views = new Set()
  return {
    // The library may come before any view does.
    initialize({model}) {
      model.on("msg:custom", (message, buffers) => keepLibrary(model, message, buffers))
    },

    render({model, el}) {
      el.classList.add("gpuviz")
      // This is never removed. anywidget's own style sheet would go when the first of several widgets closes.
      if (!document.getElementById("gpuviz-style")) {
        document.head.append(Object.assign(document.createElement("style"), {id: "gpuviz-style", textContent: model.get("css")}))
      }
      el.textContent = "gpuviz: starting …"
      const view = new View(model, el, views)
      const receive = (message, buffers) => view.receive(message, buffers)
      const kernelStatus = model.widget_manager?.kernel?.statusChanged
      const onStatus = (_, status) => /restarting|dead/.test(status) && view.kernelEnded()
      kernelStatus?.connect(onStatus)
      views.add(view)
      model.on("msg:custom", receive)
      view.greet()
      return () => {
        view.closed = true
        model.off("msg:custom", receive)
        kernelStatus?.disconnect(onStatus)
        views.delete(view)
        view.clear()
      }
    },
  }
}
