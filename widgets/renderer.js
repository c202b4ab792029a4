// What every script in panels/ runs on. gpuviz/views/drawing/renderer.py is the other end, and gives each script `parts`, the
// Bokeh models to fill in, and `look`, the palette.
//
// A script defines `panel`, with `draw(frame)` and the text for each of its `reasons` to be empty. It may also have a
// method for each Bokeh event that is routed to it, `changed` for a change of property, and `input` (see input.js).

const TRIMMED =
  "The events at the cursor were dropped to keep within max_disk, or are damaged. Click another moment on the timeline."

// What is drawn stays in the browser. Sending it back to Python would only cost time.
const set = (model, values) => model.setv(values, {sync: false})

// Fills a source's columns from a list of rows.
function setRows(source, rows) {
  set(source, {data: Object.fromEntries(Object.keys(source.data).map((name) => [name, rows.map((row) => row[name])]))})
}

// Reports what the user did to whoever supplies the frames. The random number makes a repeated action a change too.
function act(action, source = parts.frame) {
  source.tags = [JSON.stringify(action), Math.random()]
}

// The edges of `count` columns across the frame's span of time.
const columnEdges = ({start, end}, count) =>
  Float64Array.from({length: count + 1}, (_, c) => start + ((end - start) * c) / count)

function respond(panel) {
  const frame = readFrame(parts.frame)
  if (!frame) return ""
  if (cb_obj.obj === parts.frame) {
    // The caller is the ValueOf that watches the frame.
    set(parts.reason, {text: tag("div", panel.reasons?.[frame.empty] ?? "", "empty"), visible: !!frame.empty})
    set(parts.content, {visible: !frame.empty})
    if (!frame.empty) panel.draw(frame)
    listen(panel.input ?? {}, frame)
  } else if (!frame.empty) {
    panel[cb_obj.event_name ?? "changed"](frame, cb_obj)
  }
  return ""
}
