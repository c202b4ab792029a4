// Draws a TimelineFrame.

const MOST_PIECES = 5000
const EDGED_FROM = 0.02 // Of the plot's height, which is about four pixels. The edges of thinner pieces would blur.
const COMB = {depth: 0.05, teeth: 6, widestTooth: 5} // A share of the peak, a count, and columns.
const MOST_HEADROOM = 1.6 // A zoom follows the allocations, and may leave the reserved line above the plot.
const DIMMED = 0.4
const LANE = 0.075 // As in gpuviz/views/panels/memory/annotations.py.
const OOM_REACH_PX = 6
const MOMENTS = {oom: "At the OOM", peak: "At the peak", now: "Now"}
const USUAL_OUTSIDE = 2 ** 31 // A CUDA context and its libraries stay below this.

// The band of a usual CUDA context is left out where it would take most of the plot, or seem to break the limit.
function showsOutside({outside, reserved, limit}) {
  const [context, held] = [highest(outside), highest(reserved)]
  return context > USUAL_OUTSIDE || (context > 0 && context < held && context + held <= (limit ?? Infinity))
}

// The columns at which memory turns round, by more than a ripple.
function turnsOf(allocated) {
  const [turns, depth] = [[], highest(allocated) * COMB.depth]
  let [extreme, direction] = [0, 1]
  allocated.forEach((bytes, c) => {
    const change = (bytes - extreme) * direction
    if (change < -depth) {
      turns.push(c)
      direction = -direction
    }
    if (change > 0 || change < -depth) extreme = bytes
  })
  return turns
}

// Steps that are only a few pixels wide would beat against the columns. There, each narrow valley is filled with the
// lower of the peaks beside it. Returns the column to draw in place of each, or null if there is no such comb.
function closedComb(allocated) {
  const [turns, inComb] = [turnsOf(allocated), new Uint8Array(allocated.length)]
  turns.forEach((first, i) => {
    const last = turns[i + 2 * COMB.teeth]
    if (last - first <= COMB.teeth * COMB.widestTooth) inComb.fill(1, first, last + 1)
  })
  if (!inComb.includes(1)) return null
  const columns = [...allocated.keys()]
  const best = (among, sign) => among.reduce((a, b) => (sign * allocated[b] > sign * allocated[a] ? b : a))
  const peaks = columns.map((c) => best(columns.slice(c, c + COMB.widestTooth), 1))
  const closed = columns.map((c) => best(peaks.slice(Math.max(c + 1 - COMB.widestTooth, 0), c + 1), -1))
  return closed.map((other, c) => (inComb[c] && allocated[other] > allocated[c] ? other : c))
}

function withColumns(frame, columns) {
  const picked = (values) => Float64Array.from(columns, (c) => values[c])
  const bands = frame.bands.map((band) => ({...band, bytes: picked(band.bytes)}))
  const reserved = Float64Array.from(columns, (other, c) => Math.max(frame.reserved[other], frame.reserved[c]))
  return {...frame, allocated: picked(frame.allocated), reserved, bands, columns}
}

// The rectangles of those single allocations, each inside its band and on top of the band's other bytes.
// One starts a new rectangle whenever it moves up or down.
function piecesOf({singles, allocated, columns}, chosen, edges, levels) {
  const [pieces, open] = [[], []]
  allocated.forEach((_, c) => {
    if (columns && columns[c] !== c) return
    const tops = new Map()
    for (const i of chosen.filter((each) => singles.first[each] <= c && c < singles.end[each]).reverse()) {
      const slot = singles.slot[i]
      const top = tops.get(slot) ?? levels[`high${slot}`][c]
      const bottom = top - singles.size[i]
      if (bottom < levels[`low${slot}`][c]) continue
      if (open[i]?.top !== top || open[i].end !== c)
        pieces.push(
          (open[i] = {block: i, left: edges[c], bottom, top, life: singles.life[i], summary: singles.summary[i]}),
        )
      Object.assign(open[i], {end: c + 1, right: edges[c + 1]})
      tops.set(slot, bottom)
    }
  })
  return pieces
}

// While there are too many rectangles, the smaller half of the allocations is left in the bands.
function singlePieces(frame, edges, levels) {
  const sizes = frame.singles?.size ?? []
  const largestFirst = [...sizes.keys()].sort((a, b) => sizes[b] - sizes[a])
  for (let count = largestFirst.length; count > 0; count >>= 1) {
    const chosen = largestFirst.slice(0, count).sort((a, b) => a - b)
    const pieces = piecesOf(frame, chosen, edges, levels)
    if (pieces.length <= MOST_PIECES) return pieces
  }
  return []
}

// Returns the columns of the bands' source.
function levelsOf(frame, bands, edges) {
  const count = frame.allocated.length
  // A step glyph needs one more point to end at.
  const closed = (value) => edges.map((_, c) => value(Math.min(c, count - 1)))
  const data = {x: edges, next: edges.map((x, c) => edges[c + 1] ?? x), allocated: closed((c) => frame.allocated[c])}
  data.reserved = closed((c) => (edges[c] <= frame.latest ? frame.reserved[c] : NaN))
  let floor = closed(() => 0)
  look.OWNERS.forEach((_, slot) => ["low", "high", "bytes"].forEach((name) => (data[name + slot] = floor)))
  const drawn = showsOutside(frame)
  data.outside = closed((c) => (edges[c] <= frame.latest ? frame.outside[c] : 0))
  data.outside_low = closed((c) => frame.reserved[c])
  data.hover = data.outside_high = closed((c) => frame.reserved[c] + (drawn ? data.outside[c] : 0))
  for (const {slot, bytes} of bands) {
    Object.assign(data, {[`bytes${slot}`]: closed((c) => bytes[c]), [`low${slot}`]: floor})
    floor = data[`high${slot}`] = closed((c) => floor[c] + bytes[c])
  }
  return data
}

// The axis always starts at zero, so that a band's height is its share.
function fitHeight(frame, levels) {
  const peak = highest(frame.allocated, 1024)
  const all = Math.max(highest(levels.outside_high, peak), frame.prediction?.highest ?? 0)
  const top = frame.zoomed && !frame.prediction ? Math.min(all, peak * MOST_HEADROOM) : all
  const [end, shown] = [top * 1.22, parts.plot.y_range]
  // A small change is ignored, so that a live plot does not tremble.
  if (Math.abs(end / shown.end - 1) > 0.03) set(shown, {start: 0, end})
}

function verdictLine({prediction, on_gpu}) {
  if (typeof prediction === "string") return tag("div", prediction, "banner notice")
  const {change, peak_reserved, peak_allocated, verdict, command, notes, as_of} = prediction
  const range = peak_allocated && [...new Set(peak_allocated.map(size))].join(" to ")
  const peaks = peak_allocated
    ? [`With ${change}: a peak of ${range} allocated`, on_gpu && `${size(peak_reserved)} reserved`]
    : [`Reserved under ${change}: ${size(peak_reserved)} at most`]
  const text = [...peaks, verdict, asOf(as_of)].filter(Boolean).join(", ")
  const said = [key(look.PREDICTED, text, "line", notes.join(" ")), command && `<span>${tag("code", command)}</span>`]
  return items(said, "wrapping verdict")
}

// A line is listed by its code or its module, with its place below that.
function legendRow({slot, name, caption, held}) {
  const title = `title="${[caption, name].filter(Boolean).map(escaped).join("&#10;")}"`
  const [lead, place] = caption ? [caption, name] : name.split(/ (?=›)/)
  const words = place
    ? `<code ${title}>${escaped(lead)}</code><small ${title}>${tag("bdi", place)}</small>`
    : `<span class="name">${escaped(name)}</span>`
  const bytes = tag("span", held === undefined ? "" : size(held), held ? "bytes" : "bytes faint")
  return `<i class="swatch" style="background:${look.OWNERS[slot]}"></i>${words}${bytes}`
}

function legend(frame, shown, isComb) {
  const {at_cursor, moment, is_held, elapsed, on_gpu, limit, prediction} = frame
  const heading =
    tag("b", MOMENTS[moment] ?? `At ${elapsed.toFixed(3)} s`, "moment") + tag("b", size(at_cursor?.allocated ?? null))
  const keys = [
    prediction?.change && key(look.PREDICTED, on_gpu ? "reserved, predicted" : "predicted", "line"),
    on_gpu &&
      key(look.INK, highest(frame.reserved) > parts.plot.y_range.end ? "reserved, off the top" : "reserved", "line"),
    showsOutside(frame) && key(look.OUTSIDE, "outside PyTorch"),
    limit !== null && limit <= parts.plot.y_range.end && key(look.ALARM, `capacity, ${size(limit)}`, "line"),
    parts.folds.data.left.some((left, i) => left < frame.end && parts.folds.data.right[i] > frame.start) &&
      key(look.INK, "start-up or idle time, collapsed", "hatched"),
    parts.steps.data.x.length && tag("span", "△ end of a step"),
    parts.ooms.data.x.some((x) => frame.start <= x && x <= frame.end) && key(look.ALARM, "out of memory", "cross"),
    isComb && tag("span", "Adjacent peaks are merged."),
  ]
  const note = is_held ? tag("div", "The cursor is pinned. Show all makes it follow the job again.", "held") : ""
  return `${note}<div class="legend">${heading}${shown.map(legendRow).join("")}</div>${items(keys)}`
}

function advice({zoomed}, hasPieces) {
  const text = zoomed && hasPieces ? "Click an allocation for details." : "Drag to zoom, click to set the cursor."
  return tag("span", text, "advice faint")
}

// Each cell's, mark's or phase's name goes in the part of its box that is on the screen.
// The phases take the lane below the others.
function drawRangeLabels({start, end, phases}) {
  const [{data}, pixels] = [parts.ranges, (parts.plot.inner_width || 600) / (end - start)]
  const ranges = Array.from(data.label, (_, i) => rowOf(data, i))
  const top = Math.min(1 + LANE, ...ranges.map((range) => range.top)) - LANE
  const lane = {top, bottom: top - LANE * 0.92, middle: top - LANE / 2}
  const named = phases.map(([label, left, right]) => ({label, left, right, ...lane}))
  setRows(parts.phases, named)
  // A phase's name is centred, because the cursor starts at the peak, which is usually at a phase's edge.
  // An optimizer often takes the host only a moment, so its name may begin before it.
  let taken = Infinity
  const placed = named.map((box) => {
    const needed = ((box.label.length + 1) * CHARACTER_PX) / pixels
    const centred = (Math.max(box.left, start) + Math.min(box.right, end) - needed) / 2
    const left = Math.max(Math.min(centred, box.right - needed), Math.min(taken, box.left))
    taken = left + needed
    return {...box, left}
  })
  setRows(
    parts.labels,
    [...ranges, ...placed].map((box) => {
      const [left, right] = [Math.max(box.left, start), Math.min(box.right, end)]
      return {left, middle: box.middle, label: clipped(box.label, (right - left) * pixels)}
    }),
  )
}

// Zooms to the cell or mark with this index, and a little beyond it.
function zoomToRange(index) {
  const [left, right] = [parts.ranges.data.first[index], parts.ranges.data.last[index]]
  const margin = (right - left) / 50
  actOnAxis(parts.plot, {window: [left - margin, right + margin]})
}

// Enter zooms to the innermost cell or mark that holds the cursor.
function rangeKeys({cursor}, {key}) {
  const {left, right} = parts.ranges.data
  const index = key === "Enter" ? left.findLastIndex((_, i) => left[i] <= cursor && cursor <= right[i]) : -1
  if (index >= 0) zoomToRange(index)
  return index >= 0
}

const panel = {
  reasons: {
    nothing_yet:
      "No tensor has been allocated since the recording began. Run some PyTorch code and it will appear here.",
    no_memory: "No memory was recorded.",
    no_recording: "The job will appear here as soon as it starts to record.",
  },

  input: {plot: {key: (frame, event, plot) => rangeKeys(frame, event) || timeKeys(frame, event, plot)}},

  draw(given) {
    const comb = closedComb(given.allocated)
    const frame = comb ? withColumns(given, comb) : given
    const {at_cursor, prediction} = frame
    const edges = columnEdges(frame, frame.allocated.length)
    const coloured = frame.bands
      .map((band, i) => ({...band, held: at_cursor?.bands[i]}))
      .filter(({slot}) => slot !== look.OTHER)
    const rest = {
      name: frame.bands.find(({slot}) => slot === look.OTHER)?.name ?? "everything else",
      slot: look.OTHER,
      bytes: Float64Array.from(frame.allocated, (bytes, c) => bytes - total(coloured.map((band) => band.bytes[c]))),
      held: at_cursor ? at_cursor.allocated - total(coloured.map(({held}) => held)) : undefined,
    }
    const levels = levelsOf(frame, [...coloured, rest], edges)
    set(parts.columns, {data: levels})
    fitHeight(frame, levels)
    const pieces = singlePieces(frame, edges, levels)
    const edged = (piece) => ({
      ...piece,
      edge: piece.top - piece.bottom >= parts.plot.y_range.end * EDGED_FROM ? 0.35 : 0,
    })
    setRows(parts.pieces, pieces.map(edged))
    drawRangeLabels(frame)
    set(parts.limit, {visible: frame.limit !== null, location: frame.limit ?? 0})
    for (const area of parts.areas) set(area, {fill_alpha: {value: prediction?.change ? DIMMED : 1}})

    const shown = [...coloured, rest].filter(({bytes, held}) => held || bytes.some((value) => value > 0)).reverse()
    setRows(parts.names, shown)
    set(parts.legend, {text: legend(frame, shown, comb)})
    set(parts.verdict, {visible: !!prediction, text: prediction ? verdictLine(frame) : ""})
    const time = tag("b", `${frame.elapsed.toFixed(3)} s`)
    set(parts.hint, {text: items([time, advice(frame, pieces.length > 0)], "wrapping")})
  },

  changed: drawRangeLabels,

  tap(frame, {x, y}) {
    const [ranges, {start, end}] = [parts.ranges.data, parts.plot.y_range]
    const [share, reach] = [(y - start) / (end - start), (2 * (frame.end - frame.start)) / parts.plot.inner_width]
    const inLane = [...ranges.left.keys()].filter((i) => ranges.bottom[i] <= share && share <= ranges.top[i])
    const within = (slack) => inLane.find((i) => ranges.left[i] - slack <= x && x <= ranges.right[i] + slack)
    const range = within(0) ?? within(reach)
    if (range !== undefined) return zoomToRange(range)
    const oom = parts.ooms.data.x.findLastIndex((at) => Math.abs(at - x) <= (reach / 2) * OOM_REACH_PX)
    if (oom >= 0) return act({cursor: parts.ooms.data.moment[oom]})
    const {left, right, bottom, top, block} = parts.pieces.data
    const hit = left.findIndex((_, i) => left[i] <= x && x < right[i] && bottom[i] <= y && y < top[i])
    if (hit >= 0) act({single: block[hit], x})
  },
}
