// Supplies the SegmentsFrame and the picture of addresses over time, as gpuviz/views/panels/memory/segments.py does live.

const MOST_SHAPES = 20000

// The tiles that collectives are reading or writing at the cursor.
function buffersInUse({calls, entry, cursor}, tiles) {
  const found = new Map()
  calls.issued.forEach((issued, i) => {
    if (issued > cursor || calls.ended[i] < cursor) return
    for (const address of [calls.input[i], calls.output[i]]) {
      const tile = tiles.find((each) => each.state !== FREE && each.address <= address && address < each.address + each.size)
      if (tile) found.set(tile, `${entry.calls.operations[calls.operation[i]]} ${whole(calls.sequence[i])}`)
    }
  })
  return found
}

function segmentsFrame(page) {
  const {history, cursor, segments, entry: {noSegments}} = page
  if (noSegments) return {empty: noSegments}
  if (!segments.length) return {empty: history.isTrimmedAt(cursor) ? "trimmed" : "nothing_reserved"}
  const tiles = segments.flatMap(({address, tiles: own}, segment) => own.map((tile) => ({...tile, segment, offset: tile.address - address})))
  const bySize = (some) => some.toSorted((a, b) => b.size - a.size)
  const shown = page.tiles = tiles.length > MOST_SHAPES ? bySize(tiles).slice(0, MOST_SHAPES) : tiles
  const column = (rows, value) => Float64Array.from(rows, value)
  const ofBlock = (value, otherwise) => column(shown, ({block}) => block === undefined ? otherwise : value(block))
  const place = ({segment, offset, size: bytes}) => ({segment, offset, size: bytes})
  const bytesOf = (some) => total(some.map((tile) => tile.size))
  const holes = bySize(tiles.filter(({state}) => state === FREE))
  const headings = [...new Set(segments.map(({heading}) => heading))]
  const selected = tiles.find(({address}) => address === page.tile?.address)
  const {older, born, owner} = history.blocks
  return {
    cursor, headings,
    segments: {
      size: column(segments, (segment) => segment.size),
      heading: column(segments, ({heading}) => headings.indexOf(heading)),
      registered: column(segments, ({registered}) => registered),
    },
    shapes: {
      ...Object.fromEntries(["segment", "offset", "size", "state"].map((name) => [name, column(shown, (tile) => tile[name])])),
      block: column(shown, (_, i) => i),
      count: column(shown, () => 1),
      slot: ofBlock((block) => page.slotOf(page.groupOf(block)), 0),
      summary: ofBlock((block) => owner[block], 0),
      age: ofBlock((block) => older[block] ? -1 : (cursor - history.times[born[block]]) / 1e9, -1),
    },
    summaries: history.owners.map(({summary}) => summary),
    buffers: [...buffersInUse(page, tiles)].map(([tile, call]) => ({...place(tile), call})),
    holes: {
      count: holes.length, bytes: bytesOf(holes), largest: holes.slice(0, 3).map(place),
      in_unused_segments: bytesOf(holes.filter((hole) => hole.size === segments[hole.segment].size)),
    },
    pending: bytesOf(tiles.filter(({state}) => state === PENDING)),
    thinned: history.leftOut > 0,
    selected_place: selected ? place(selected) : null,
    block: blockDetails(page),
    holders: null,
    picture_narrowed: false,
  }
}

function drawAddressPicture(page) {
  const {history, named, pictureShape: [height, width]} = page
  const {blocks, spans, times} = history
  const [start, end] = [page.window[0], Math.min(page.window[1], page.entry.extent[2])]
  const shown = history.segmentsBetween(start, end).sort((a, b) => spans.address[a] - spans.address[b])
  // The rows cover every address that was ever reserved, with the gaps between segments removed.
  let reach = 0
  const runs = shown.map((i) => [Math.max(spans.address[i], reach), reach = Math.max(reach, spans.address[i] + spans.size[i])])
  const bytes = total(runs.map(([low, high]) => high - low))
  const addresses = []
  let below = 0
  for (const [low, high] of runs) {
    for (let at; (at = (addresses.length + 0.5) * bytes / height - below) < high - low && addresses.length < height;) addresses.push(low + at)
    below += high - low
  }
  const [first, last] = [start, end].map(page.position)
  const pixels = new Uint8Array(height * width)
  const column = (time) => Math.min(Math.max(Math.ceil((page.position(time) - first) / (last - first) * width - 0.5), 0), width)
  const paint = (address, size, from, to, colour) => {
    const [left, right] = [column(from), column(to)]
    if (left === right) return
    for (let row = after(addresses, address); addresses[row] < address + size; row++) pixels.fill(colour, row * width + left, row * width + right)
  }
  for (const i of shown) paint(spans.address[i], spans.size[i], spans.start[i], spans.end[i], 1)
  for (const i of history.held(history.moment(start), history.moment(end))) {
    paint(blocks.address[i], blocks.size[i], times[blocks.born[i]], times[blocks.freeing[i]], 3 + page.slotOf(page.groupOf(i)))
    paint(blocks.address[i], blocks.size[i], times[blocks.freeing[i]], times[blocks.freed[i]], 2)
  }
  const image = new (page.Bokeh.require("core/util/ndarray").Uint8NDArray)(pixels, [height, width])
  const columns = {image, x: first, width: last - first, height: bytes}
  named("addresses").data = Object.fromEntries(Object.entries(columns).map(([name, value]) => [name, bytes && end > start ? [value] : []]))
  named("address-picture").y_range.end = bytes || 1
}
