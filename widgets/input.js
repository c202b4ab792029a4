// Passes keys and clicks to a panel's script. Bokeh has no events for keys, nor for clicks inside text.
//
// A panel's `input` names parts, each with a `key` handler that returns whether it used the key, a `press` handler, or
// both. The part needs the attributes from style.takes_input.

function listen(input, frame) {
  for (const [name, handlers] of Object.entries(input)) parts[name].gpuvizInput = {...handlers, frame}
  const {index} = cb_context
  const listening = (globalThis.gpuvizListening ??= new WeakSet())
  if (listening.has(index)) return
  listening.add(index)
  // A live frame can replace a row between a press and its release, and then there is no click.
  for (const type of ["keydown", "keyup", "pointerdown"])
    document.addEventListener(type, (event) => dispatch(index, event), true)
}

// Bokeh's own outline around a plot that has the focus is too faint to find.
function showFocus(element) {
  element.toggleAttribute("data-tabbed-to", true)
  element.addEventListener("focusout", () => element.removeAttribute("data-tabbed-to"), {once: true})
}

// Returns whether the press was on a link to the Code tab.
function followLink(index, path) {
  const link = path.find((each) => each.dataset?.code)
  const screen = link && path.find((each) => each.classList?.contains("with-code"))
  const model = screen && [...index.all_views()].find((view) => view.el === screen)?.model
  if (model) act(JSON.parse(link.dataset.code), model.tags[0])
  return Boolean(model)
}

function dispatch(index, event) {
  const path = event.composedPath()
  if (event.type === "pointerdown" && event.button === 0 && followLink(index, path)) return
  const element = path.find((each) => each.hasAttribute?.("data-gpuviz-input"))
  if (event.type === "keyup") return event.key === "Tab" && element && showFocus(element)
  const model = element && [...index.all_views()].find((view) => view.el === element)?.model
  const {key, press, frame} = model?.gpuvizInput ?? {}
  if (!frame || frame.empty || event.ctrlKey || event.metaKey || event.altKey) return
  if (event.type === "pointerdown") return event.button === 0 && press?.(frame, path[0])
  const pressesATool = event.key === "Enter" && path.some((each) => each.classList?.contains("bk-Toolbar"))
  if (pressesATool || !key?.(frame, event, model, element)) return
  event.preventDefault()
  event.stopPropagation()
}

// gpuviz/views/drawing/time_axis.py gives each plot over time the axis's sources as its tags.
const cursorOf = ({tags: [, cursor]}) => cursor.data.x[0]
const actOnAxis = ({tags: [extent]}, action) => act(action, extent)

// The keys that work in every plot over time.
function timeKeys(frame, {key, shiftKey}, plot) {
  const {start, end} = plot.x_range
  const [span, cursor] = [end - start, Math.min(Math.max(cursorOf(plot), start), end)]
  const zoom = (factor) => ({window: [cursor + (start - cursor) * factor, cursor + (end - cursor) * factor]})
  const pan = (share) => ({window: [start + span * share, end + span * share], cursor: cursor + span * share})
  const move = (share) => ({cursor: Math.min(Math.max(cursor + span * share * (shiftKey ? 10 : 1), start), end)})
  const action = {
    ArrowLeft: move(-0.01),
    ArrowRight: move(0.01),
    PageUp: pan(-0.5),
    PageDown: pan(0.5),
    "+": zoom(0.5),
    "=": zoom(0.5),
    "-": zoom(2),
    Home: {everything: true},
  }[key]
  if (action) actOnAxis(plot, action)
  return Boolean(action)
}
