// Works out the SegmentsFrame and the picture of addresses over time, as gpuviz/views/panels/memory/segments.py does.

const placeOf = ({segment, offset, size: bytes}) => ({segment, offset, size: bytes})
const bytesOf = (rows) => total(rows.map((row) => row.size))
const inState = (tiles, wanted) => tiles.filter(({state}) => state === wanted)

// The tiles that collectives are reading or writing at the cursor.
function buffersInUse({entry: {calls}, cursor, layout: {tiles}}) {
  const [found, addresses] = [new Map(), tiles.map(({address}) => address)]
  calls.issued.forEach((issued, i) => {
    if (issued > cursor || calls.ended[i] < cursor) return
    for (const address of [calls.input[i], calls.output[i]]) {
      const tile = tiles[after(addresses, address) - 1]
      if (tile?.block !== undefined && address < tile.address + tile.size)
        found.set(tile, `${calls.operation[i]} ${whole(calls.sequence[i])}`)
    }
  })
  return [...found].map(([tile, call]) => ({...placeOf(tile), call}))
}

// The boxes that begin a shape. If there are too many, small neighbours share a shape.
function shapeStarts(boxes) {
  if (boxes.length <= MOST_SHAPES) return boxes
  const covered = total(boxes.map(({width}) => Math.min(width, WIDEST_COUNTED)))
  const cells = 2 ** Math.floor(Math.log2(Math.max(MOST_SHAPES / 2 / covered, 1)))
  const cellOf = ({segment, left}) => Math.floor((segment + left) * cells)
  return boxes.filter((box, i) => !i || cellOf(box) !== cellOf(boxes[i - 1]) || box.width * cells >= 1)
}

// The part under a zoom gets finer shapes than the rest. A shape takes the colour of its largest block.
function shapesOf({history, palette, cursor, layout: {segments, tiles}, focus: {mapZoom: zoom}}) {
  const boxes = tiles.map(({segment, offset, size: bytes}, index) => ({
    index,
    segment,
    left: offset / segments[segment].size,
    width: bytes / segments[segment].size,
  }))
  const zoomed = new Set(zoom?.segments)
  const seen = boxes.filter(
    ({segment, left, width}) => zoomed.has(segment) && left + width >= zoom.left && left <= zoom.right,
  )
  const firsts = distinct([...shapeStarts(boxes), ...shapeStarts(seen)].map(({index}) => index))
  const runs = firsts.map((first, i) => indexes(first, firsts[i + 1] ?? tiles.length))
  const grade = (i) => Math.floor(tiles[i].size / SIZE_STEP)
  const largest = runs.map((run) => run.reduce((top, i) => (grade(i) >= grade(top) ? i : top)))
  const blocks = largest.map((i) => tiles[i].block)
  const owners = blocks.map((block) => history.blocks.owner[block] ?? 0)
  const numbers = distinct(owners)
  const column = (rows, name) => Float64Array.from(rows, (i) => tiles[i][name])
  const shapes = {
    block: Int32Array.from(largest),
    segment: column(firsts, "segment"),
    offset: column(firsts, "offset"),
    state: column(largest, "state"),
    size: Float64Array.from(runs, (run) => total(column(run, "size"))),
    count: Int32Array.from(runs, (run) => run.length),
    slot: Uint8Array.from(palette.ofBlocks(blocks)),
    summary: Int32Array.from(owners, (number) => notBefore(numbers, number)),
    age: Float32Array.from(pick(history.blocks.born, blocks), (born) =>
      Number.isFinite(born) ? (cursor - born) / 1e9 : -1,
    ),
  }
  return {shapes, summaries: numbers.map((number) => history.owners[number].summary)}
}

function inWords({blocks, tensors, owners}, block) {
  const {module, place} = owners[blocks.owner[block]]
  return tensors[blocks.tensor[block]][0] || module || place
}

function namedBlocks({history, layout: {tiles}}, shapes) {
  return [...shapes.block.keys()]
    .filter((i) => shapes.count[i] === 1 && shapes.state[i] !== STATE.free)
    .sort((a, b) => shapes.size[b] - shapes.size[a])
    .slice(0, MOST_NAMED)
    .map((i) => ({block: shapes.block[i], text: inWords(history, tiles[shapes.block[i]].block)}))
}

function keepers({history, layout: {segments, tiles}}, free) {
  const isKept = ({size: bytes, expandable}, i) =>
    2 * free[i] > bytes && free[i] < bytes && bytes > SMALL_SEGMENT && !expandable
  return [...segments.keys()]
    .filter((i) => isKept(segments[i], i))
    .sort((a, b) => free[b] - free[a])
    .slice(0, MOST_KEEPERS)
    .map((i) => {
      const used = tiles.filter(({segment, state}) => segment === i && state !== STATE.free)
      const tile = used.reduce((top, each) => (each.size > top.size ? each : top))
      const {place} = history.owners[history.blocks.owner[tile.block]]
      return {...placeOf(tile), blocks: used.length, text: inWords(history, tile.block), place}
    })
}

function segmentsFrame(scene) {
  const {
    history,
    cursor,
    layout,
    focus,
    entry: {noSegments},
  } = scene
  if (noSegments) return {empty: noSegments}
  if (!layout?.segments.length) return {empty: layout ? "nothing_reserved" : "trimmed"}
  const {segments, tiles} = layout
  const holes = inState(tiles, STATE.free).sort((a, b) => b.size - a.size)
  const origins = distinct(segments.map(({origin}) => origin))
  const selected = tiles.find(({address}) => address === focus.block?.address)
  const [drawn, free] = [shapesOf(scene), new Float64Array(segments.length)]
  for (const hole of holes) free[hole.segment] += hole.size
  return {
    cursor,
    segments: {
      size: Float64Array.from(segments, (segment) => segment.size),
      free,
      is_small: Uint8Array.from(segments, (each) =>
        each.expandable ? each.size % LARGE_PAGE !== 0 : each.size === SMALL_SEGMENT,
      ),
      heading: Int32Array.from(segments, ({origin}) => origins.indexOf(origin)),
      registered: Uint8Array.from(segments, ({registered}) => registered),
    },
    headings: origins.map((origin) => history.origins[origin].heading),
    ...drawn,
    buffers: buffersInUse(scene),
    holes: {
      count: holes.length,
      bytes: bytesOf(holes),
      largest: holes.slice(0, LARGEST_HOLES).map(placeOf),
      in_unused_segments: bytesOf(holes.filter((hole) => hole.size === segments[hole.segment].size)),
    },
    named: namedBlocks(scene, drawn.shapes),
    keepers: keepers(scene, free),
    failed: oomAt(scene)?.requested ?? null,
    pending: bytesOf(inState(tiles, STATE.pending_free)),
    thinned: history.leftOut > 0,
    selected_place: selected ? placeOf(selected) : null,
    block: blockDetails(scene),
    holders: null,
    picture_narrowed: scene.picture?.narrowed ?? false,
  }
}

// The address that each row shows, and the bytes that all rows cover. The gaps between segments are left out.
function pictureRows(segments, height) {
  let reach = 0
  const runs = segments.map(({address, size: length}) => [
    Math.max(address, reach),
    (reach = Math.max(reach, address + length)),
  ])
  const stacked = [0, ...runningTotals(runs.map(([low, high]) => high - low))]
  const addresses = indexes(0, height).map((row) => {
    const offset = Math.floor(((row + 0.5) * stacked.at(-1)) / height)
    const run = Math.min(after(stacked, offset), runs.length) - 1
    return runs[run][0] + offset - stacked[run]
  })
  return {addresses, bytes: stacked.at(-1)}
}

// As `picture` in gpuviz/analysis/blocks/addresses.py, it draws only a few chunks near the cursor if the span is long.
function addressPicture({history, scale, palette, span, cursor, entry}) {
  const wanted = [span[0], Math.min(span[1], entry.latest)]
  let [[start, end], first, stop] = [wanted, history.chunkAt(wanted[0]), after(history.starts, wanted[1])]
  if (stop - first > PICTURE_CHUNKS) {
    first = clamp(history.chunkAt(cursor) - 1, first, stop - PICTURE_CHUNKS)
    stop = first + PICTURE_CHUNKS
    start = Math.max(start, history.starts[first])
    end = Math.min(end, history.endOfChunk(stop - 1))
  }
  const segments = history.segmentsBetween(start, end).filter((segment) => segment.start < history.endOfChunk(stop - 1))
  if (!segments.length || start >= end) return null
  const [height, width] = PICTURE_SHAPE
  const [{addresses, bytes}, pixels] = [pictureRows(segments, height), new Uint8Array(height * width)]
  const times = scale.edges(start, end, 2 * width).filter((_, i) => i % 2)
  const paint = (address, length, from, until, colour) => {
    const [left, right] = [notBefore(times, from), notBefore(times, until)]
    if (left >= right) return
    for (let row = notBefore(addresses, address); addresses[row] < address + length; row++)
      pixels.fill(colour, row * width + left, row * width + right)
  }
  for (const segment of segments) paint(segment.address, segment.size, segment.start, segment.end, PIXEL.free)
  const {address, size: sizes, born, freeing, freed} = history.blocks
  for (const chunk of indexes(first, stop).filter((each) => !history.chunks.trimmed[each])) {
    const [from, until] = [history.starts[chunk], history.endOfChunk(chunk)]
    const blocks = history.held(Math.max(start, from), Math.min(end, until - 1))
    palette.ofBlocks(blocks).forEach((slot, i) => {
      const block = blocks[i]
      const [begun, freeAsked, ended] = [born, freeing, freed].map((column) => clamp(column[block], from, until))
      paint(address[block], sizes[block], begun, freeAsked, PIXEL.firstColour + slot)
      paint(address[block], sizes[block], freeAsked, ended, PIXEL.pending)
    })
  }
  const source = {
    image: pixels,
    x: scale.seconds(start),
    width: scale.seconds(end) - scale.seconds(start),
    height: bytes,
  }
  return {source, narrowed: start !== wanted[0] || end !== wanted[1]}
}
