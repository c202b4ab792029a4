// Runs cells on a kernel, and shows their outputs through VS Code's own widget manager, in place of JupyterLab's.
;async ({manager, requirejs, anywidget, kernelName}) => {
  const kernel = await jupyterapp.serviceManager.kernels.startNew({name: kernelName})
  await kernel.info
  const url = (source) => URL.createObjectURL(new Blob([source], {type: "text/javascript"}))
  ;(0, eval)(requirejs)
  ;(await import(url(manager))).activate()
  vscIPyWidgets8.load()
  window.requirejs.config({paths: {anywidget: `${url(anywidget)}#`}})
  const outputs = document.body.appendChild(document.createElement("div"))
  outputs.style = "position:fixed;inset:0;z-index:9999;overflow:auto;padding:8px;background:#1e1e1e"
  // JupyterLab's theme is switched off, so that the widget has only VS Code's to follow.
  for (const name of ["ui-font-color1", "ui-font-color2", "layout-color0"])
    outputs.style.setProperty(`--jp-${name}`, "initial")
  for (const [name, colour] of Object.entries({
    foreground: "#ccc",
    descriptionForeground: "#9d9d9d",
    "editor-background": "#1e1e1e",
  })) {
    outputs.style.setProperty(`--vscode-${name}`, colour)
  }
  const loader = {widgetsRegisteredInRequireJs: new Set(["anywidget"]), errorHandler() {}, successHandler() {}}
  const widgets = new vscIPyWidgets.WidgetManager(kernel, outputs, loader, () => {})

  async function show(data) {
    const [node, widget] = [
      outputs.appendChild(document.createElement("div")),
      data["application/vnd.jupyter.widget-view+json"],
    ]
    if (!widget) return (node.innerHTML = data["text/html"] ?? "")
    const view = await widgets.create_view(await widgets.get_model(widget.model_id), {el: node})
    return widgets.display_view(data, view, {node})
  }

  window.runCell = (code) => {
    const future = kernel.requestExecute({code})
    window.finished = false
    future.onIOPub = ({header, content}) => {
      if (header.msg_type === "display_data") show(content.data)
    }
    future.done.then(() => (window.finished = true))
  }
}
