// Opens an exported page. As in gpuviz/views/state, controls write to a focus, and every frame comes from one scene.
// gpuviz/views/hosts/page.py joins this folder's scripts into one, after the constants that they share with Python.

const WORKED_OUT = {timeline: timelineFrame, segments: segmentsFrame, owners: ownersFrame, code: codeFrame}
const LOOKED_UP = {pinned: pinnedFrame, collectives: collectivesFrame, steps: stepsFrame}

async function unzipped(name) {
  const text = atob(document.getElementById(`gpuviz-${name}`).textContent)
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i))
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")))
}

class Page {
  constructor(Bokeh, content) {
    const bokeh = Bokeh.require("document").Document.from_json(content.document, [])
    const models = new Map([...bokeh.all_models].map((model) => [model.name, model]))
    Object.assign(this, content, {
      Bokeh,
      bokeh,
      named: (name) => models.get(name),
      palettes: {},
      range: models.get("timeline").x_range,
    })
    this.usualPanes = Object.fromEntries(
      ["segments", "owners", "collectives", "steps"].map((view) => [view, models.get(`${view}-panes`).active]),
    )
    // `entry` is the device that is shown. Elsewhere, null leaves the choice to the recording.
    this.focus = {
      entry: this.devices[0],
      device: null,
      stackBy: null,
      step: null,
      whatIf: null,
      window: null,
      cursor: null,
      ...NO_SELECTION,
      call: null,
      mapZoom: null,
      tab: null,
      panes: {},
      width: WIDTHS[0],
      missingRank: null,
    }
    connectControls(this)
    this.draw()
  }

  set(changes) {
    const {focus} = this
    Object.assign(focus, changes)
    if (focus.window !== null || focus.cursor !== null) focus.device ??= focus.entry.device
    this.latestScene = null
    this.queued ||= requestAnimationFrame(() => this.draw())
  }

  // Shows that device of that rank, or else the rank's usual one.
  choose(rank, device) {
    const own = this.devices.filter((entry) => entry.rank === rank)
    const entry = own.find((each) => each.device === device) ?? own.find(({isUsual}) => isUsual) ?? own[0]
    if (!entry) return this.set({missingRank: rank})
    this.set({
      entry,
      device,
      missingRank: null,
      ...(entry !== this.focus.entry && {...NO_SELECTION, mapZoom: null, step: null}),
    })
  }

  // Runs `work`, which sets controls and ranges, without taking that for the viewer's doing.
  quietly(work) {
    this.drawing = true
    try {
      work()
    } finally {
      this.drawing = false
    }
  }

  // Puts back what Python drew for a device, and reads its history.
  open(entry) {
    this.quietly(() => this.bokeh.apply_json_patch({events: entry.patch}))
    this.opened = {
      entry,
      history: entry.history && new History(entry.history),
      scale: new TimeScale(entry.folds),
      calls: drawnCalls(this),
    }
  }

  // A rank's devices share their groups, and so their colours.
  palette({entry: {rank}, history}, stackBy) {
    if (this.palettes[stackBy]?.rank !== rank) this.palettes[stackBy] = new Palette(history, stackBy)
    return Object.assign(this.palettes[stackBy], {rank, history})
  }

  scene() {
    if (this.latestScene) return this.latestScene
    const {
      focus,
      focus: {entry},
    } = this
    if (this.opened?.entry !== entry) this.open(entry)
    const cursor = clamp(focus.cursor ?? entry.usualCursor, 0, entry.latest)
    const scene = (this.latestScene = {...this.opened, focus, cursor, span: focus.window ?? entry.whole, layout: null})
    if (!scene.history) return scene
    scene.palette = this.palette(scene, focus.stackBy ?? entry.usualStackBy)
    // Moving the cursor changes none of these inputs, and so does not go through every block again.
    const inputs = [this.devices.indexOf(entry), scene.palette.stackBy, focus.width, scene.span].join()
    if (this.sampled?.inputs !== inputs) this.sampled = {inputs, columns: timelineColumns(scene)}
    scene.columns = this.sampled.columns
    if (!entry.noSegments && !scene.history.isTrimmedAt(cursor)) scene.layout = scene.history.layout(cursor)
    if (scene.layout?.segments.length && focus.panes.segments === PICTURE_PANE) scene.picture = addressPicture(scene)
    return scene
  }

  // A tab that is hidden is left out, unless `everything` is wanted.
  frames(everything = false) {
    const scene = this.scene()
    const shown = ["timeline", this.views[scene.focus.tab ?? scene.entry.usualTab]]
    const workedOut = Object.entries(WORKED_OUT).filter(([panel]) => everything || shown.includes(panel))
    const lookedUp = Object.entries(LOOKED_UP).map(([panel, frameOf]) => {
      const drawn = readFrame(this.named(`${panel}-frame`))
      return [panel, drawn.empty ? drawn : frameOf(scene, drawn)]
    })
    return Object.fromEntries([...workedOut.map(([panel, frameOf]) => [panel, frameOf(scene)]), ...lookedUp])
  }

  draw() {
    this.queued = null
    const [scene, frames] = [this.scene(), this.frames()]
    this.quietly(() => {
      this.drawControls(scene)
      this.drawPlots(scene)
      for (const [panel, frame] of Object.entries(frames)) writeFrame(this.named(`${panel}-frame`), frame)
    })
    this.drawRemarks(scene)
    element.dataset.frame = this.frame = (this.frame ?? 0) + 1
  }

  drawControls({entry, focus}) {
    const {named} = this
    const ordered = this.devices.toSorted((a, b) => a.order[0] - b.order[0] || a.order[1] - b.order[1])
    const options = (entries, name) => [...new Map(entries.map((each) => [String(each[name]), each.labels[name]]))]
    const show = (name, choices, value) => named(name).setv({options: choices, value: String(value)})
    show("rank", options(ordered, "rank"), entry.rank)
    show(
      "device",
      options(
        ordered.filter(({rank}) => rank === entry.rank),
        "device",
      ),
      entry.device,
    )
    show("what-if", entry.whatIfOptions, focus.whatIf in entry.predictions ? focus.whatIf : WHAT_IF_OFF)
    named("stack-by").active = STACKINGS.indexOf(focus.stackBy ?? entry.usualStackBy)
    named("tabs").active = focus.tab ?? entry.usualTab
    for (const [view, usual] of Object.entries(this.usualPanes))
      named(`${view}-panes`).active = focus.panes[view] ?? usual
  }

  drawPlots(scene) {
    const [{named, range}, {scale, span, cursor, picture}] = [this, scene]
    const [start, end] = span.map((time) => scale.seconds(time))
    range.setv({start, end})
    named("cursor").data = {x: [scale.seconds(cursor)]}
    const {x, reserved} = predictionOf(scene)
    named("predicted").data = {x, reserved}
    const {Uint8NDArray} = this.Bokeh.require("core/util/ndarray")
    const row = picture && {...picture.source, image: new Uint8NDArray(picture.source.image, PICTURE_SHAPE)}
    named("addresses").data = Object.fromEntries(
      Object.keys(named("addresses").data).map((name) => [name, row ? [row[name]] : []]),
    )
    if (row) named("address-picture").y_range.end = row.height
  }

  drawRemarks({history, focus: {missingRank}}) {
    remarks.textContent = [
      missingRank !== null && `Rank ${missingRank}'s memory is not in this page.`,
      history?.leftOut &&
        `To keep this page small, ${counted(history.leftOut, "small, brief allocation")} are left out of the detail. Totals, the peak and each OOM are exact.`,
      history?.chunks.trimmed.includes(true) && "The oldest detail was trimmed from the recording.",
      this.leftOutDevices &&
        `${counted(this.leftOutDevices, "device")} with lower peaks are left out of the memory views.`,
    ]
      .filter(Boolean)
      .join(" ")
  }
}

const library = {}
new Function(await (await unzipped("library")).text()).call(library)
const element = document.getElementById("gpuviz")
const remarks = Object.assign(document.createElement("p"), {id: "gpuviz-thinned", role: "status"})
element.after(remarks)
const page = new Page(library.Bokeh, await (await unzipped("data")).json())
element.replaceChildren()
await library.Bokeh.require("embed/standalone").add_document_standalone(page.bokeh, element)
Object.assign(element, {gpuvizDocument: page.bokeh, gpuvizPage: page, className: "gpuviz-drawn"})
globalThis.gpuvizLibraries = new Map([["page", Promise.resolve(library.Bokeh)]])
