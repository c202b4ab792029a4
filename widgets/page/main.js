// Opens an exported page and answers its controls. views/page.py joins this folder's scripts into one.

async function unzipped(name) {
  const text = atob(document.getElementById(`gpuviz-${name}`).textContent)
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i))
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")))
}

class Page {
  constructor(Bokeh, content, bytes) {
    const bokeh = Bokeh.require("document").Document.from_json(content.document, [])
    const models = new Map([...bokeh.all_models].map((model) => [model.name, model]))
    Object.assign(this, content, {Bokeh, bokeh, bytes, named: (name) => models.get(name), slots: new Map(), grouping: "byLine"})
    this.range = this.named("timeline").x_range
    this.ownerOf = (block) => this.history.owners[this.history.blocks.owner[block]]
    this.slotOf = (block) => this.slots.get(this.ownerOf(block)[this.grouping]) ?? this.look.OWNERS.length - 1
    this.choose(this.devices[0])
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
    this.history = entry.history && (entry.unpacked ??= new History(entry.history, this.bytes))
    this.tile = this.owner = null
    const {leftOut, trimmed} = this.history
    document.getElementById("gpuviz-thinned").textContent = [
      leftOut && `To keep this page small, ${counted(leftOut, "small, brief allocation")} are left out of the detail. Totals, the peak and each OOM are exact.`,
      trimmed && "The oldest detail was trimmed from the recording.",
      this.leftOutDevices && `${counted(this.leftOutDevices, "device")} with lower peaks are left out of the memory views.`,
    ].filter(Boolean).join(" ")
    this.cursor ??= this.history.peak ?? 0
    this.redraw()
  }

  redraw() {
    if (this.queued) return
    this.queued = true
    requestAnimationFrame(() => {
      this.queued = false
      this.named("cursor").data = {x: [this.cursor / 1e9]}
      if (this.history) this.draw()
      document.getElementById("gpuviz").dataset.frame = this.frame = (this.frame ?? 0) + 1
    })
  }

  draw() {
    const {named, history} = this
    this.window = [this.range.start * 1e9, this.range.end * 1e9]
    const wanted = [this.entry.rank, this.entry.device, this.grouping, ...this.window].join()
    if (wanted !== this.drawn) drawTimeline(this)
    const hint = this.zoomedIn ? "Each shape is one allocation; click it for details." : "Drag or scroll to zoom, click to set the cursor."
    named("timeline-hint").text = items([figure(`${(this.cursor / 1e9).toFixed(3)} s`, hint)])
    const segments = history.segmented ? history.layout(this.cursor) : []
    if (history.segmented) drawSegmentMap(this, segments)
    if (history.segmented && named("address-picture").visible) drawAddressPicture(this)
    drawOwners(this, segments)
    this.drawn = wanted
  }

  set(changes) {
    Object.assign(this, {tile: null, owner: null}, changes)
    this.redraw()
  }

  showAll() {
    const [start, end] = this.history ? this.history.extent.map((time) => time / 1e9) : [this.range.reset_start, this.range.reset_end]
    this.range.setv({start, end})
  }

  goTo(time) {
    const {start, end} = this.range
    if (time / 1e9 < start || time / 1e9 > end) this.range.setv({start: time / 1e9 - (end - start) / 2, end: time / 1e9 + (end - start) / 2})
    this.set({cursor: time})
  }

  showFinding({ranks, device, time, view, group, sequence}) {
    const blamed = this.devices.filter(({rank}) => ranks.includes(rank))
    this.choose(blamed.find((entry) => entry.device === device) ?? blamed[0] ?? this.entry)
    this.named("tabs").active = this.tabs.indexOf(view)
    if (group) selectCall(this, allCalls(this).find((call) => call.group === group && call.sequence === sequence))
    this.goTo(time)
  }

  listen() {
    const {named} = this
    const on = (model, event, react) => model.js_event_callbacks = {
      ...model.js_event_callbacks, [event]: [...model.js_event_callbacks[event] ?? [], {execute: react}],
    }
    const onChange = (model, property, react) => model.properties[property].change.connect(() => react(model[property]))
    for (const plot of this.bokeh.all_models) {
      if (plot.x_range !== this.range) continue
      on(plot, "tap", (event) => this.set({cursor: event.x * 1e9, tile: plot.name === "timeline" && this.history ? singleAt(this, event) : null}))
      on(plot, "doubletap", () => this.showAll())
    }
    on(named("segment-map"), "tap", (event) => this.set({tile: tileAt(this, event)}))
    on(named("lanes-plot"), "tap", (event) => selectCall(this, callAt(this, event)))
    on(named("flame-graph"), "tap", ({x, y}) => {
      const box = this.boxes.find(({left, right, top, bottom}) => left <= x && x < right && top <= y && y < bottom)
      this.set({owner: box && this.ownerOf(box.owner)})
    })
    on(named("peak"), "button_click", () => this.goTo(this.history.peak))
    on(named("show-all"), "button_click", () => this.showAll())
    this.findings.forEach((finding, i) => {
      for (const button of [named(`finding-${i}`), i === 0 && named("show-finding")]) if (button) on(button, "button_click", () => this.showFinding(finding))
    })
    for (const range of [this.range, named("flame-graph").x_range]) for (const side of ["start", "end"]) onChange(range, side, () => this.redraw())
    onChange(named("address-picture"), "visible", () => this.redraw())
    onChange(named("stack-by"), "active", (index) => this.set({grouping: ["byLine", "byModule", "byPhase", "byRole"][index]}))
    onChange(named("owners").selected, "indices", ([row]) => row === undefined || this.set({owner: this.ownerOf(named("owners").data.owner[row])}))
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
