// Writes what the viewer does to the page's focus, as the handlers in gpuviz/views/panels and drawing/time_axis.py do.

const NO_SELECTION = {block: null, owner: null, line: null}

function connectControls(page) {
  const {named, focus, range} = page
  const set = (changes) => page.set(changes)
  const timeAt = (seconds) => page.scene().scale.time(seconds * 1e9)

  // Ours go first, as Python's handlers do, so that a panel's action for the same click has the last word.
  const on = (model, event, react) =>
    (model.js_event_callbacks = {
      ...model.js_event_callbacks,
      [event]: [{execute: react}, ...(model.js_event_callbacks[event] ?? [])],
    })
  const onPress = (name, react) => on(named(name), "button_click", react)
  // A change that the page makes while it draws is only the echo of a control being set.
  const onChange = (model, property, react) =>
    model.properties[property].change.connect(() => page.drawing || react(model[property]))
  const onAction = (name, react) => onChange(named(name), "tags", ([text]) => react(JSON.parse(text)))

  const showEverything = () => set({window: null, cursor: null, block: null, call: null, step: null})
  const moveCursor = (seconds) => set({cursor: timeAt(seconds), block: null})
  const zoom = (left, right) => set({window: [timeAt(left), Math.max(timeAt(right), timeAt(left) + NARROWEST)]})
  const selectCall = ({x, y}) => set({call: callAt(page.scene(), timeAt(x), y)})

  function goToPeak() {
    const peak = focus.entry.peakAt
    const [start, end] = focus.window ?? [peak, peak]
    const half = Math.floor((end - start) / 2)
    set({cursor: peak, block: null, window: start <= peak && peak <= end ? focus.window : [peak - half, peak + half]})
  }

  function goToAStep() {
    const {step} = focus.entry
    set({step, window: step.window, cursor: step.peakAt, block: null})
  }

  function goToFinding({rank, device, cursor, window, line, view, tab, call}) {
    page.choose(rank ?? focus.entry.rank, device ?? focus.device)
    set({...NO_SELECTION, cursor, window, line, tab: tab ?? focus.tab, panes: {...focus.panes, [view]: undefined}})
    set({call: call && callNamed(page.scene(), call)})
  }

  // The cursor goes to the nearest moment of the allocation's life.
  function selectSingle({single, x}) {
    const block = page.scene().columns.blocks[single]
    set({...NO_SELECTION, block, cursor: clamp(timeAt(x), block.born, block.freeing - 1)})
  }

  function selectTile(index, cursor) {
    const {history} = page.scene()
    const tile = history.layout(cursor).tiles[index] ?? null
    set({...NO_SELECTION, cursor, block: tile?.block === undefined ? tile : history.block(tile.block, cursor)})
  }

  function showCode({file, line, cursor}) {
    set({line: [file, line], tab: page.views.indexOf("code"), ...(cursor !== undefined && {cursor, block: null})})
  }

  function selectRank({rank, cursor, device}) {
    if (cursor !== undefined) set({cursor: timeAt(cursor)})
    page.choose(rank, device ?? focus.device)
  }

  for (const plot of [...page.bokeh.all_models].filter((model) => model.x_range === range)) {
    on(plot, "tap", ({x}) => moveCursor(x))
    on(plot, "doubletap", showEverything)
  }
  for (const side of ["start", "end"]) onChange(range, side, () => zoom(range.start, range.end))
  onAction("extent", ({everything, window, cursor}) => {
    if (everything) showEverything()
    if (window) zoom(...window)
    if (cursor !== undefined) moveCursor(cursor)
  })
  onAction("timeline-frame", (action) => ("single" in action ? selectSingle(action) : set({...action, block: null})))
  onAction("segments-frame", ({zoom: mapZoom, block, cursor}) => (mapZoom ? set({mapZoom}) : selectTile(block, cursor)))
  onAction("owners-frame", ({owner, cursor}) => set({...NO_SELECTION, owner, cursor, tab: named("tabs").active}))
  onAction("code-frame", showCode)
  onAction("code-link", showCode)
  onAction("collectives-frame", (action) => ("rank" in action ? selectRank(action) : selectCall(action)))
  on(named("lanes-plot"), "tap", selectCall)
  onPress("one-step", goToAStep)
  onPress("peak", goToPeak)
  for (const name of ["show-all", "show-all-calls"]) onPress(name, showEverything)
  onPress("show-finding", () => goToFinding(page.findings[0]))
  page.findings.forEach((finding, i) => onPress(`finding-${i}`, () => goToFinding(finding)))
  // A plot that is hidden has no width.
  onChange(named("timeline"), "inner_width", (width) => width && set({width: clamp(width, ...WIDTHS)}))
  onChange(named("tabs"), "active", (tab) => set({tab}))
  for (const view of Object.keys(page.usualPanes))
    onChange(named(`${view}-panes`), "active", (pane) => set({panes: {...focus.panes, [view]: pane}}))
  onChange(named("stack-by"), "active", (index) => set({stackBy: STACKINGS[index]}))
  onChange(named("what-if"), "value", (whatIf) => set({whatIf}))
  onChange(named("rank"), "value", (rank) => page.choose(+rank, focus.device))
  onChange(named("device"), "value", (device) => page.choose(focus.entry.rank, +device))
}
