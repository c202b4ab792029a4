// Shows the screen in an anywidget. The other end is gpuviz/views/hosts/notebook.py.

const KERNEL_ENDED =
  "The kernel has been restarted or has stopped, so this is only the last picture. Run the cell again for the interactive view."
const KERNEL_UNREACHABLE = "The connection to the kernel was lost. This view resumes when it reconnects."

// Widget messages wait behind a running cell. The control channel has a thread of its own.
function sendOnControlChannel(model, data) {
  const kernel = model.get("control") && model.widget_manager?.kernel
  if (!kernel?.sendControlMessage) return false
  const header = {
    msg_id: randomId(),
    msg_type: "gpuviz_message",
    version: "5.3",
    session: kernel.clientId,
    username: kernel.username,
    date: new Date().toISOString(),
  }
  const content = {widget: model.get("key"), data}
  const message = {channel: "control", header, parent_header: {}, metadata: {}, content, buffers: []}
  try {
    kernel.sendControlMessage(message, false, true).dispose() // No reply will come.
    return true
  } catch {
    return false
  }
}

class NotebookView extends View {
  constructor(model, element, siblings) {
    super(element, model.get("bokeh"), siblings)
    this.model = model
    // The picture that is saved with the notebook is redundant while the widget is drawn.
    const picture = `.gpuviz-picture-${model.get("key")}`
    const textContent = `${picture}, .jp-OutputArea-child:has(${picture}) { display: none }`
    this.hidePicture = Object.assign(document.createElement("style"), {textContent})
  }

  send(data) {
    if (!(this.model.get("control") && this.onControl && sendOnControlChannel(this.model, data))) this.model.send(data)
  }

  sendGreeting(hello) {
    sendOnControlChannel(this.model, hello)
    this.model.send(hello)
  }

  async show(message, buffers) {
    await super.show(message, buffers)
    if (this.document) document.head.append(this.hidePicture)
  }

  clear() {
    this.hidePicture.remove()
    super.clear()
  }
}

const widget = () => {
  const views = new Set()
  let ended = false
  function onStatus(_, status) {
    if (ended || !/restarting|dead/.test(status)) return
    ended = true
    for (const view of views) view.suspend(KERNEL_ENDED)
  }
  // A frame or its acknowledgement may have been lost with the connection, and each end would wait for the other.
  function onConnection(_, status) {
    for (const view of ended ? [] : views) status === "connected" ? view.greet() : view.suspend(KERNEL_UNREACHABLE)
  }
  return {
    initialize({model}) {
      // The library may come before any view does.
      model.on("msg:custom", (message, buffers) => keepLibrary(model.get("bokeh"), message, buffers))
      const {statusChanged, connectionStatusChanged} = model.widget_manager?.kernel ?? {}
      statusChanged?.connect(onStatus)
      connectionStatusChanged?.connect(onConnection)
      return () => {
        statusChanged?.disconnect(onStatus)
        connectionStatusChanged?.disconnect(onConnection)
      }
    },

    render({model, el}) {
      el.classList.add("gpuviz")
      // This is never removed. anywidget's own style sheet would go when the first of several widgets closes.
      if (!document.getElementById("gpuviz-style")) {
        document.head.append(
          Object.assign(document.createElement("style"), {id: "gpuviz-style", textContent: model.get("css")}),
        )
      }
      const view = new NotebookView(model, el, views)
      const receive = (message, buffers) => view.receive(message, buffers)
      views.add(view)
      model.on("msg:custom", receive)
      ended ? view.suspend(KERNEL_ENDED) : view.greet()
      return () => {
        view.closed = true
        model.off("msg:custom", receive)
        views.delete(view)
        view.clear()
      }
    },
  }
}

export default widget
