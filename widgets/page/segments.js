// The Segments tab, as views/segment_map.py and views/segments.py draw it.

const MOST_SHAPES = 20000

// Gives each segment its top and bottom in pixels, and returns the groups' headings.
function arrange(segments, height) {
  const names = [...new Set(segments.map(({heading}) => heading))].sort()
  const gap = Math.min(17, height / 2 / names.length)
  const room = height - gap * names.length
  const least = Math.min(9, room * 0.5 / segments.length)
  const scale = (room - least * segments.length) / total(segments.map(({size}) => size))
  let y = 0
  return names.map((name) => {
    const mine = segments.filter(({heading}) => heading === name).sort((a, b) => b.size - a.size || a.address - b.address)
    const heading = {y: y += gap, text: gap > 10 ? `${name}: ${size(total(mine.map((s) => s.size)))} in ${counted(mine.length, "segment")}` : ""}
    for (const segment of mine) {
      const tall = least + segment.size * scale
      Object.assign(segment, {top: y, bottom: y + tall - Math.min(tall / 8, 2)})
      y += tall
    }
    return heading
  })
}

function drawSegmentMap(page, segments) {
  const {history, look, named, cursor} = page
  setRows(named("segment-headings"), arrange(segments, look.mapHeight))
  const tiles = segments.flatMap((segment) => segment.tiles.map((tile) => {
    const left = (tile.address - segment.address) / segment.size
    const born = history.times[history.blocks.born[tile.block]]
    return {
      ...tile, left, right: left + tile.size / segment.size, top: segment.top, bottom: segment.bottom, count: 1,
      segment: segment.size, registered: segment.registered, name: history.blocks.owner[tile.block], age: born ? (cursor - born) / 1e9 : -1,
      colour: tile.state === LIVE ? page.slotOf(tile.block) : look.OWNERS.length - 1 + tile.state,
    }
  }))
  page.tiles = tiles.sort((a, b) => b.size - a.size)
  const holes = tiles.filter(({state}) => state === FREE)
  setRows(named("segment-blocks"), tiles.slice(0, MOST_SHAPES))
  setRows(named("segment-buffers"), [])
  setRows(named("segment-registered"), segments.filter(({registered}) => registered))
  named("segment-names").data = {name: history.owners.map(({summary}) => summary)}
  const chosen = tiles.filter(({address}) => address === page.tile?.address).map((tile) => ({...tile, colour: look.CURSOR}))
  setRows(named("segment-outlines"), [...holes.slice(0, 1).map((hole) => ({...hole, colour: look.INK})), ...chosen])
  const keys = [key(look.FREE, history.leftOut ? "free, or left out" : "free"), key(look.PENDING, "pending free")]
  named("segment-summary").text = items([...keys, figure(size(holes[0]?.size ?? 0), "largest hole")])
  const bytes = (some) => size(total(some.map((tile) => tile.size)))
  named("segment-details").text = page.tile ? tileDetails(page, page.tile) : tag("h4", "At the cursor") + facts([
    ["Free", `${bytes(holes)} in ${counted(holes.length, "hole")}`],
    ["Largest holes", holes.slice(0, 3).map((hole) => size(hole.size).replace(" ", "\u00a0")).join(", ")],
    ["In unused segments", bytes(holes.filter((hole) => hole.size === hole.segment))],
    ["Pending free", bytes(tiles.filter(({state}) => state === PENDING))],
  ]) + tag("p", "Click a block for its size, age, module and stack. Scroll to zoom. The largest hole is outlined.", "faint")
}

function tileAt(page, {x, y}) {
  return page.tiles.find(({left, right, top, bottom}) => left <= x && x <= right && top - 1 <= y && y <= bottom + 1) ?? null
}

function drawAddressPicture(page) {
  const {history, named, look: {picture: [height, width]}} = page
  const {blocks, spans, times} = history
  const [start, end] = [page.window[0], Math.min(page.window[1], history.extent[2])]
  const shown = history.segmentsBetween(start, end).sort((a, b) => spans.address[a] - spans.address[b])
  // Every address that was reserved at some moment, with the gaps closed up.
  let reach = 0
  const runs = shown.map((i) => [Math.max(spans.address[i], reach), reach = Math.max(reach, spans.address[i] + spans.size[i])])
  const bytes = total(runs.map(([low, high]) => high - low))
  const addresses = []
  let below = 0
  for (const [low, high] of runs) {
    for (let at; (at = (addresses.length + 0.5) * bytes / height - below) < high - low && addresses.length < height;) addresses.push(low + at)
    below += high - low
  }
  const pixels = new Uint8Array(height * width)
  const column = (time) => Math.min(Math.max(Math.ceil((time - start) / (end - start) * width - 0.5), 0), width)
  const paint = (address, size, from, to, colour) => {
    const [left, right] = [column(from), column(to)]
    if (left === right) return
    for (let row = after(addresses, address); addresses[row] < address + size; row++) pixels.fill(colour, row * width + left, row * width + right)
  }
  for (const i of shown) paint(spans.address[i], spans.size[i], spans.start[i], spans.end[i], 1)
  for (const i of history.held(history.moment(start), history.moment(end))) {
    paint(blocks.address[i], blocks.size[i], times[blocks.born[i]], times[blocks.freeing[i]], 3 + page.slotOf(i))
    paint(blocks.address[i], blocks.size[i], times[blocks.freeing[i]], times[blocks.freed[i]], 2)
  }
  const image = new (page.Bokeh.require("core/util/ndarray").Uint8NDArray)(pixels, [height, width])
  setRows(named("addresses"), bytes && end > start ? [{image, x: start / 1e9, width: (end - start) / 1e9, height: bytes}] : [])
  named("address-picture").y_range.end = bytes || 1
}
