// Draws a TimelineFrame.

const MOST_PIECES = 5000
const EDGE_ALPHA = 0.44
const THIN_SHARE = 0.015 // This share of the plot's height is about three pixels.
const USUAL_OUTSIDE = 2 ** 31 // A CUDA context and its libraries stay below this.

// For a small job the CUDA context would take most of the plot, so its band is left out.
const showsOutside = ({outside, reserved}) =>
  highest(outside, 0) > USUAL_OUTSIDE || (highest(outside, 0) < highest(reserved, 0) && outside.some(Boolean))

// The rectangles of those single allocations. One moves down, and so starts a new rectangle, when one below it is freed.
function piecesOf({singles, allocated}, chosen, edges) {
  const [pieces, open] = [[], []]
  allocated.forEach((top, c) => {
    const live = chosen.filter((i) => singles.first[i] <= c && c < singles.end[i])
    let bottom = top - total(live.map((i) => singles.size[i]))
    for (const i of live) {
      if (open[i]?.bottom !== bottom) {
        const described = {
          slot: singles.slot[i],
          life: singles.life[i],
          summary: singles.summary[i],
          alpha: i % 2 ? 0.72 : 0.95,
        }
        pieces.push(
          (open[i] = {block: i, first: c, left: edges[c], bottom, top: bottom + singles.size[i], ...described}),
        )
      }
      Object.assign(open[i], {end: c + 1, right: edges[c + 1]})
      bottom += singles.size[i]
    }
  })
  return pieces
}

// While there are too many rectangles, the smaller half of the allocations is left in the bands.
function singlePieces(frame, edges) {
  const sizes = frame.singles?.size ?? []
  const largestFirst = [...sizes.keys()].sort((a, b) => sizes[b] - sizes[a])
  for (let count = sizes.length; count > 0; count >>= 1) {
    const pieces = piecesOf(
      frame,
      largestFirst.slice(0, count).sort((a, b) => a - b),
      edges,
    )
    if (pieces.length <= MOST_PIECES) return pieces
  }
  return []
}

// Returns the top of the bands in each column. What is drawn as pieces is taken out of them.
function drawBands(frame, bands, pieces, edges) {
  const count = frame.allocated.length
  // A step glyph needs one more point to end at.
  const closed = (value) => edges.map((_, c) => value(Math.min(c, count - 1)))
  const data = {x: edges, next: edges.map((x, c) => edges[c + 1] ?? x), allocated: closed((c) => frame.allocated[c])}
  data.reserved = closed((c) => (edges[c] <= frame.latest ? frame.reserved[c] : NaN))
  look.OWNERS.forEach((_, slot) => ["low", "high", "bytes"].forEach((name) => (data[name + slot] = closed(() => 0))))
  const drawn = showsOutside(frame)
  data.outside = closed((c) => (edges[c] <= frame.latest ? frame.outside[c] : 0))
  data.outside_low = closed((c) => frame.reserved[c])
  data.outside_high = closed((c) => frame.reserved[c] + (drawn ? data.outside[c] : 0))
  let floor = closed(() => 0)
  for (const {slot, bytes} of bands) {
    const rest = Float64Array.from(bytes)
    for (const piece of pieces)
      if (piece.slot === slot) for (let c = piece.first; c < piece.end; c++) rest[c] -= piece.top - piece.bottom
    Object.assign(data, {[`bytes${slot}`]: closed((c) => bytes[c]), [`low${slot}`]: floor})
    floor = data[`high${slot}`] = closed((c) => floor[c] + rest[c])
  }
  data.hover = closed((c) =>
    floor[c] < frame.allocated[c] ? floor[c] : data.reserved[c] + (drawn ? data.outside[c] : 0),
  )
  set(parts.columns, {data})
  return floor
}

// Given a `floor`, the memory below it does not change on the screen, and is cut off to leave room for the rest.
function fitHeight(frame, floor) {
  const peak = highest(frame.allocated, 1024)
  const top =
    floor === null ? Math.max(highest(parts.columns.data.outside_high, peak), frame.prediction?.highest ?? 0) : peak
  const start = floor === null ? 0 : Math.max(floor - (top - floor) * 0.12 - 1024, 0)
  const [end, shown] = [top + (top - start) * 0.22, parts.plot.y_range]
  // A small change is ignored, so that a live plot does not tremble.
  if (start !== shown.start || Math.abs((end - start) / (shown.end - shown.start) - 1) > 0.03) set(shown, {start, end})
}

// A thin rectangle's edge is faint, because the edges of many would add up to black and hide their colours.
function edgeAlpha({bottom, top}) {
  const {start, end} = parts.plot.y_range
  return EDGE_ALPHA * Math.min((top - bottom) / (end - start) / THIN_SHARE, 1)
}

function verdictLine({prediction, on_gpu}) {
  if (typeof prediction === "string") return tag("span", prediction, "faint")
  const {change, peak_reserved, peak_allocated, verdict, command, notes, as_of} = prediction
  const peaks = peak_allocated
    ? [
        `with ${change}: a peak of ${peak_allocated.map(size).join(" to ")} allocated`,
        on_gpu && `${size(peak_reserved)} reserved`,
      ]
    : [`reserved under ${change}: ${size(peak_reserved)} at most`]
  const text = [...peaks, verdict, asOf(as_of)].filter(Boolean).join(", ")
  return items(
    [key(look.PREDICTED, text, "line", notes.join(" ")), command && `<span>${tag("code", command)}</span>`],
    "wrapping",
  )
}

// Each cell's or mark's name goes in the part of its box that is on the screen.
function drawRangeLabels({start, end}) {
  const [{data}, pixels] = [parts.ranges, (parts.plot.inner_width || 600) / (end - start)]
  setRows(
    parts.labels,
    Array.from(data.label, (label, i) => {
      const [left, right] = [Math.max(data.left[i], start), Math.min(data.right[i], end)]
      return {left, middle: data.middle[i], label: clipped(label, (right - left) * pixels)}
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

  draw(frame) {
    const edges = columnEdges(frame, frame.allocated.length)
    const coloured = frame.bands.filter(({slot}) => slot !== look.OTHER)
    const rest = Float64Array.from(frame.allocated, (bytes, c) => bytes - total(coloured.map((band) => band.bytes[c])))
    const name = frame.bands.find(({slot}) => slot === look.OTHER)?.name ?? "everything else"
    const bands = [...coloured, {name, slot: look.OTHER, bytes: rest}]
    const pieces = singlePieces(frame, edges)
    const floor = drawBands(frame, bands, pieces, edges)
    const zoomedIn = frame.zoomed && pieces.length > 0
    fitHeight(frame, zoomedIn ? Math.min(...floor) : null)
    setRows(
      parts.pieces,
      pieces.map((piece) => ({...piece, edge: edgeAlpha(piece)})),
    )
    drawRangeLabels(frame)
    set(parts.limit, {visible: frame.limit !== null, location: frame.limit ?? 0})

    const shown = bands.filter(({bytes}) => bytes.some((value) => value > 0)).reverse()
    setRows(parts.names, shown)
    set(parts.legend, {
      text: items(
        [
          ...shown.map(({slot, name}) => key(look.OWNERS[slot], name)),
          frame.on_gpu && key(look.INK, "reserved", "line"),
          showsOutside(frame) && key(look.OUTSIDE, "outside PyTorch"),
          frame.limit !== null && key(look.ALARM, "limit", "line"),
          parts.folds.data.left.length && key(look.INK, "idle time, folded", "hatched"),
        ],
        "listed wrapping",
      ),
    })
    set(parts.verdict, {visible: !!frame.prediction, text: frame.prediction ? verdictLine(frame) : ""})
    const advice = zoomedIn
      ? "Each shape is one allocation; click it for details."
      : "Drag to zoom, click to set the cursor."
    set(parts.hint, {
      text: items([tag("b", `${frame.elapsed.toFixed(3)} s`), tag("span", advice, "advice faint")], "wrapping"),
    })
  },

  changed: drawRangeLabels,

  tap(frame, {x, y}) {
    const [ranges, {start, end}] = [parts.ranges.data, parts.plot.y_range]
    const [share, reach] = [(y - start) / (end - start), (2 * (frame.end - frame.start)) / parts.plot.inner_width]
    const inLane = [...ranges.left.keys()].filter((i) => ranges.bottom[i] <= share && share <= ranges.top[i])
    const within = (slack) => inLane.find((i) => ranges.left[i] - slack <= x && x <= ranges.right[i] + slack)
    const range = within(0) ?? within(reach)
    if (range !== undefined) return zoomToRange(range)
    const {left, right, bottom, top, block} = parts.pieces.data
    const hit = left.findIndex((_, i) => left[i] <= x && x < right[i] && bottom[i] <= y && y < top[i])
    if (hit >= 0) act({single: block[hit], x})
  },
}
