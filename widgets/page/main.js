// Opens an exported page, keeps track of what the viewer is looking at, and supplies each panel's frame.
// gpuviz/views/hosts/page.py joins this folder's scripts into one.

const BY_ROLE = 3
const FRAMES = {
  timeline: timelineFrame, segments: segmentsFrame, owners: ownersFrame, pinned: pinnedFrame, collectives: collectivesFrame, steps: stepsFrame,
}

async function unzipped(name) {
  const text = atob(document.getElementById(`gpuviz-${name}`).textContent)
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i))
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")))
}

function unpackDevice({history, calls, pinned}, bytes) {
  return {
    history: history && new History(history, bytes),
    calls: calls && unpackTable(bytes, calls.columns),
    pinned: pinned && {...pinned, samples: unpackTable(bytes, pinned.samples), history: pinned.history && new History(pinned.history, bytes)},
  }
}

class Page {
  constructor(Bokeh, content, bytes) {
    const bokeh = Bokeh.require("document").Document.from_json(content.document, [])
    const models = new Map([...bokeh.all_models].map((model) => [model.name, model]))
    Object.assign(this, content, {Bokeh, bokeh, bytes, named: (name) => models.get(name), slots: new Map(), grouping: 0})
    this.wanted = null  // Where the viewer has put the cursor. Until then, it is at the peak.
    this.range = this.named("timeline").x_range
    this.position = (time) => toPosition(this.named("folds"), time / 1e9)
    this.time = (position) => Math.round(toTime(this.named("folds"), position) * 1e9)
    this.ownerOf = (block) => this.history.owners[this.history.blocks.owner[block]]
    this.groupOf = (block) => this.grouping === BY_ROLE ? this.history.roles[this.history.blocks.role[block]] : this.ownerOf(block).groups[this.grouping]
    this.slotOf = (group) => this.slots.get(group) ?? this.bands
    this.choose(this.devices[this.opensOn])
    this.listen()
  }

  choose(entry) {
    const {named} = this
    this.entry = entry
    this.bokeh.apply_json_patch({events: entry.patch})
    const options = (entries, value, label) => [...new Map(entries.map((other) => [String(other[value]), other.labels[label]]))]
    const ranks = options(this.devices, "rank", 0)
    named("rank").setv({options: ranks, value: String(entry.rank), visible: ranks.length > 1})
    named("device").setv({options: options(this.devices.filter(({rank}) => rank === entry.rank), "device", 1), value: String(entry.device)})
    Object.assign(this, entry.unpacked ??= unpackDevice(entry, this.bytes), {tile: null, owner: null})
    const {leftOut, trimmed} = this.history ?? {}
    document.getElementById("gpuviz-thinned").textContent = [
      leftOut && `To keep this page small, ${counted(leftOut, "small, brief allocation")} are left out of the detail. Totals, the peak and each OOM are exact.`,
      trimmed?.length && "The oldest detail was trimmed from the recording.",
      this.leftOutDevices && `${counted(this.leftOutDevices, "device")} with lower peaks are left out of the memory views.`,
    ].filter(Boolean).join(" ")
    this.redraw()
  }

  redraw() {
    if (this.queued) return
    this.queued = true
    requestAnimationFrame(() => {
      this.queued = false
      this.draw()
      document.getElementById("gpuviz").dataset.frame = this.frame = (this.frame ?? 0) + 1
    })
  }

  draw() {
    const {named, history, entry} = this
    const latest = entry.extent[2]
    this.cursor = Math.min(Math.max(this.wanted ?? entry.peak ?? latest, 0), latest)
    this.window = [this.range.start, this.range.end].map(this.time)
    this.segments = entry.noSegments || history.isTrimmedAt(this.cursor) ? [] : history.layout(this.cursor)
    named("cursor").data = {x: [this.position(this.cursor)]}
    for (const [panel, frameOf] of Object.entries(FRAMES)) writeFrame(named(`${panel}-frame`), frameOf(this))
    if (!entry.noSegments && named("address-picture").visible) drawAddressPicture(this)
  }

  // The times at the edges of `count` columns across the screen.
  edges(count) {
    const {start, end} = this.range
    return Float64Array.from({length: count + 1}, (_, c) => this.time(start + (end - start) * c / count))
  }

  set(changes) {
    Object.assign(this, changes)
    this.redraw()
  }

  showAll() {
    const [start, end] = this.entry.extent.map(this.position)
    this.range.setv({start, end})
    this.set({wanted: null, tile: null, call: null})
  }

  goToPeak() {
    const [{start, end}, peak] = [this.range, this.position(this.entry.peak)]
    if (peak < start || peak > end) this.range.setv({start: peak - (end - start) / 2, end: peak + (end - start) / 2})
    this.set({wanted: this.entry.peak, tile: null})
  }

  showFinding(finding) {
    const blamed = this.devices.filter(({rank}) => finding.ranks.includes(rank))
    this.choose(blamed.find(({device}) => device === finding.device) ?? blamed[0] ?? this.entry)
    this.named("tabs").active = this.tabs.indexOf(finding.view)
    this.showAll()
    if (finding.call) this.named("collectives-panes").active = 0
    if (finding.span) this.range.setv({start: this.position(finding.span[0]), end: this.position(finding.span[1])})
    this.set({wanted: finding.time, call: finding.call && callOfFinding(this, finding.call)})
  }

  listen() {
    const {named} = this
    // Ours go first, as Python's handlers do, so that a panel's action for the same click has the last word.
    const on = (model, event, react) => model.js_event_callbacks = {
      ...model.js_event_callbacks, [event]: [{execute: react}, ...model.js_event_callbacks[event] ?? []],
    }
    const onChange = (model, property, react) => model.properties[property].change.connect(() => react(model[property]))
    const onTags = (name, react) => onChange(named(name), "tags", ([text]) => react(JSON.parse(text)))
    const onAction = (panel, react) => onTags(`${panel}-frame`, react)
    for (const plot of this.bokeh.all_models) {
      if (plot.x_range !== this.range) continue
      on(plot, "tap", ({x}) => this.set({wanted: this.time(x), tile: null}))
      on(plot, "doubletap", () => this.showAll())
    }
    onTags("extent", ({everything, window, cursor}) => {
      if (everything) this.showAll()
      if (window) this.range.setv({start: window[0], end: window[1]})
      if (cursor !== undefined) this.set({wanted: this.time(cursor), tile: null})
    })
    onAction("collectives", (place) => this.set({call: callAt(this, place)}))
    onAction("timeline", (action) => selectSingle(this, action))
    onAction("segments", ({zoom, block, cursor}) => zoom || this.set({tile: this.tiles[block] ?? null, owner: null, wanted: cursor}))
    onAction("owners", ({owner, cursor}) => this.set({owner, tile: null, wanted: cursor}))
    on(named("lanes-plot"), "tap", (event) => this.set({call: callAt(this, event)}))
    on(named("peak"), "button_click", () => this.goToPeak())
    on(named("show-all"), "button_click", () => this.showAll())
    this.findings.forEach((finding, i) => {
      for (const button of [named(`finding-${i}`), i === 0 && named("show-finding")]) if (button) on(button, "button_click", () => this.showFinding(finding))
    })
    for (const side of ["start", "end"]) onChange(this.range, side, () => this.redraw())
    onChange(named("timeline"), "inner_width", () => this.redraw())
    for (const pane of ["address-picture", "layers"]) onChange(named(pane), "visible", () => this.redraw())
    onChange(named("stack-by"), "active", (grouping) => this.set({grouping, slots: new Map()}))
    const pick = (wanted) => (entry => entry && entry !== this.entry && this.choose(entry))(this.devices.find(wanted))
    onChange(named("rank"), "value", (rank) => +rank === this.entry.rank || pick((entry) => entry.rank === +rank))
    onChange(named("device"), "value", (device) => pick((entry) => entry.rank === this.entry.rank && entry.device === +device))
  }
}

const library = {}
new Function(await (await unzipped("library")).text()).call(library)
const payload = new Uint8Array(await (await unzipped("data")).arrayBuffer())
const headLength = new DataView(payload.buffer).getUint32(0, true)
const content = JSON.parse(new TextDecoder().decode(payload.subarray(4, 4 + headLength)))
const element = document.getElementById("gpuviz")
element.after(Object.assign(document.createElement("p"), {id: "gpuviz-thinned"}))
const {bokeh} = new Page(library.Bokeh, content, payload.subarray(4 + headLength))
element.replaceChildren()
await library.Bokeh.require("embed/standalone").add_document_standalone(bokeh, element)
Object.assign(element, {gpuvizDocument: bokeh, className: "gpuviz-drawn"})
globalThis.gpuvizLibraries = new Map([["page", Promise.resolve(library.Bokeh)]])
