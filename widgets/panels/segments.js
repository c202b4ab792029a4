// Draws a SegmentsFrame. Segments are grouped by pool and stream, and laid in rows, largest first and all to one scale.
// The small pool is collapsed into a last row. Places are shares of the map's width, and pixels from its top.

const HEADING_PX = 16
const ROW_PX = {least: 17, most: 60, small: 12, request: 15, gap: 3}
const SEGMENT_GAP = 0.003
const MOST_SQUEEZED = 4 // The map shrinks by no more than this, to be on the scale of a failed allocation.
const EDGED_FROM_PX = 6 // The edges of narrower shapes would hide their colours.
const LISTED_KEEPERS = 2
const [LIVE, FREE] = [0, 2]

// Fills rows of `width` bytes, in order.
function shelved(members, sizes, width) {
  const rows = []
  let used = Infinity
  for (const i of members) {
    if (used + sizes[i] > width) {
      rows.push([])
      used = 0
    }
    rows.at(-1).push(i)
    used += sizes[i]
  }
  return rows
}

// The fewest bytes for a row with which the groups fit into that many rows.
function rowBytes(groups, sizes, rows) {
  let width = Math.max(highest(sizes), total(groups.flat().map((i) => sizes[i])) / rows)
  while (total(groups.map((members) => shelved(members, sizes, width).length)) > rows) width *= 1.04
  return width
}

function rowName(row, sizes) {
  const areAlike = row.length > 1 && row.every((i) => sizes[i] === sizes[row[0]])
  return areAlike ? `${row.length} × ${size(sizes[row[0]])}` : size(total(row.map((i) => sizes[i])))
}

// The box of each segment, the rows and their headings, and the bytes that the map's width stands for.
function arrange({segments, headings, failed}) {
  const sizes = segments.size
  const every = [...sizes.keys()].sort((a, b) => sizes[b] - sizes[a])
  const small = segments.is_small.every(Boolean) ? [] : every.filter((i) => segments.is_small[i])
  const large = small.length ? every.filter((i) => !segments.is_small[i]) : every
  const names = [...new Set(large.map((i) => headings[segments.heading[i]]))].sort()
  const groups = names.map((name) => large.filter((i) => headings[segments.heading[i]] === name))

  let y = failed ? 2 * (ROW_PX.request + 1) + ROW_PX.gap : 0
  const free = parts.map.y_range.bounds[1] - y - (small.length ? HEADING_PX + ROW_PX.small : 0)
  const headingPx = free / 2 / names.length >= HEADING_PX ? HEADING_PX : 0
  const room = free - headingPx * names.length
  const fit = Math.max(Math.floor(room / ROW_PX.least), names.length)
  const natural = rowBytes(groups, sizes, fit)
  const width = failed > natural && failed <= MOST_SQUEEZED * natural ? failed : natural
  const shelves = groups.map((members) =>
    large.length <= fit ? members.map((i) => [i]) : shelved(members, sizes, natural),
  )
  const tall = Math.min(room / shelves.flat().length, ROW_PX.most)

  const [boxes, rows, titles] = [[], [], []]
  function lay(row, bytes, height) {
    const [top, bottom] = [y, y + height - Math.min(ROW_PX.gap, height / 5)]
    let left = 0
    for (const i of row) {
      const share = sizes[i] / bytes
      boxes[i] = {left, right: left + share - Math.min(SEGMENT_GAP, share / 6), top, bottom}
      left += share
    }
    rows.push({y: (top + bottom) / 2, text: height >= ROW_PX.small ? rowName(row, sizes) : ""})
    y += height
  }
  function title(name, members) {
    const [bytes, unused] = [sizes, segments.free].map((column) => size(total(members.map((i) => column[i]))))
    const count = counted(members.length, "segment")
    const text = `${name}: ${bytes} in ${count}, ${unused} free`
    const fits = text.length * CHARACTER_PX <= (parts.map.inner_width || 600)
    titles.push({y: (y += HEADING_PX), text: fits ? text : `${name}: ${bytes}`})
  }
  names.forEach((name, g) => {
    if (headingPx) title(name, groups[g])
    for (const row of shelves[g]) lay(row, width, tall)
  })
  if (small.length) {
    title("Small pool, not to scale", small)
    lay(small, total(small.map((i) => sizes[i])), ROW_PX.small)
  }
  return {boxes, rows, titles, width}
}

function boxOf({segments}, {boxes}, place) {
  const {left, right, top, bottom} = boxes[place.segment]
  const at = (bytes) => left + ((right - left) * bytes) / segments.size[place.segment]
  return {...place, top, bottom, left: at(place.offset), right: at(place.offset + place.size)}
}

// The failed allocation, and the largest hole below it.
function requestBars({failed, holes}, {width}) {
  const hole = holes.largest[0]?.size ?? 0
  const bar = (index, bytes, name, fill, colour, text) => {
    const top = index * (ROW_PX.request + 1) + 1
    const right = (bytes / Math.max(width, failed)) * (1 - SEGMENT_GAP)
    return {left: 0, right, top, bottom: top + ROW_PX.request - 2, fill, colour, name, text}
  }
  const remark = hole >= failed ? ", in a pool or stream that it cannot use" : ""
  const [asked, free] = distinctSizes(failed, hole)
  return [
    bar(0, failed, "failed allocation", look.ALARM, look.ALARM, `${asked} requested`),
    bar(1, hole, "largest hole", look.FREE, look.INK, hole ? `${free} free${remark}` : "There is none"),
  ]
}

function textOn(colour) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16))
  return colour === look.FREE ? look.INK : 0.3 * red + 0.59 * green + 0.11 * blue > 140 ? "#1f2328" : "#fff"
}

// A box gets the longest of its texts that fits in the part of it that is on the screen.
function labelsOf(frame, blocks, bars, pixels) {
  const {start, end} = parts.map.x_range
  const stretch = parts.map.y_range.bounds[1] / Math.abs(parts.map.y_range.end - parts.map.y_range.start)
  const blank = Object.fromEntries(Object.keys(parts.labels.data).map((name) => [name, ""])) // Each ink has a column.
  const label = (box, texts, colour) => {
    const [left, right] = [Math.max(box.left, start), Math.min(box.right, end)]
    const text = texts.find((each) => each.length * CHARACTER_PX + 6 <= (right - left) * pixels)
    const fits = text && (box.bottom - box.top) * stretch >= 11
    return fits && {...blank, x: left + 5 / pixels, y: (box.top + box.bottom) / 2, text, [colour]: text}
  }
  const names = new Map(frame.named.map(({block, text}) => [block, printable(text)]))
  const colours = [...look.OWNERS, look.PENDING, look.FREE]
  const inBlocks = blocks.map((box, i) => {
    if (box.count > 1 || (box.right - box.left) * pixels < 5 * CHARACTER_PX) return null
    const [bytes, name] = [size(box.size), names.get(frame.shapes.block[i])]
    const texts = box.state === FREE ? [`${bytes} free`] : name ? [`${bytes}  ${name}`, name] : []
    return label(box, [...texts, bytes], textOn(colours[box.colour]))
  })
  const inBars = bars.map(
    (bar) =>
      label(bar, [bar.text], textOn(bar.fill)) || label({...bar, left: bar.right, right: 1}, [bar.text], bar.colour),
  )
  return [...inBlocks, ...inBars].filter(Boolean)
}

function drawMap(frame) {
  const {inner_height: height, y_range} = parts.map
  if (height > 1 && height !== y_range.bounds[1]) set(y_range, {bounds: [0, height], start: height, end: 0})
  const {segments, shapes, holes} = frame
  const places = arrange(frame)
  const box = (place) => boxOf(frame, places, place)
  const pixels = (parts.map.inner_width || 600) / (parts.map.x_range.end - parts.map.x_range.start)
  const edged = (shape, alpha) => ({...shape, edge: (shape.right - shape.left) * pixels >= EDGED_FROM_PX ? alpha : 0})
  const blocks = Array.from(shapes.segment, (segment, i) => ({
    ...edged(box({segment, offset: shapes.offset[i], size: shapes.size[i]}), 0.35),
    state: shapes.state[i],
    count: shapes.count[i],
    age: shapes.age[i],
    summary: frame.summaries[shapes.summary[i]],
    segment_size: segments.size[segment],
    registered: segments.registered[segment],
    colour: shapes.state[i] === LIVE ? shapes.slot[i] : look.OTHER + shapes.state[i],
  }))
  const bars = frame.failed ? requestBars(frame, places) : []
  const rows = [...bars.map(({top, bottom, name}) => ({y: (top + bottom) / 2, text: name})), ...places.rows]
  const outlined = [
    [holes.largest[0], look.INK],
    [frame.selected_place, look.CURSOR],
  ].filter(([place]) => place)
  const sources = {
    blocks,
    rows,
    request: bars,
    frames: places.boxes.filter((_, i) => segments.free[i]).map((each) => edged(each, 0.6)),
    headings: places.titles,
    labels: labelsOf(frame, blocks, bars, pixels),
    pointers: frame.keepers.map(box).map(({left, right, top}) => ({x: (left + right) / 2, y: top + 1})),
    buffers: frame.buffers.map(box),
    registered: places.boxes.filter((_, i) => segments.registered[i]),
    outlines: outlined.map(([place, colour]) => ({...box(place), colour})),
  }
  for (const [name, content] of Object.entries(sources)) setRows(parts[name], content)
  const ticks = rows.map(({y}) => y)
  if (String(ticks) !== String(parts.ticker.ticks)) set(parts.ticker, {ticks})
}

function legend({holes, buffers, segments, thinned, pending, keepers}) {
  return items([
    key(look.FREE, thinned ? "free, or left out" : "free"),
    pending && key(look.PENDING, "pending free"),
    buffers.length && key(look.INK, "in a collective", "hatched"),
    segments.registered.some(Boolean) && key(look.REGISTERED, "NCCL-registered (inferred)", "line"),
    figure(size(holes.largest[0]?.size ?? 0), "largest hole"),
    keepers.length && key(look.ALARM, "stops a mostly empty segment being released", "pointer"),
  ])
}

function keeperDetails({segments}, {segment, size: bytes, blocks, text, place}) {
  const unbroken = (amount) => size(amount).replace(" ", "\u00a0")
  const user = blocks > 1 ? `${whole(blocks)} blocks, the largest ${unbroken(bytes)}` : `a block of ${unbroken(bytes)}`
  const source = [...new Set([text, place])].join(", ")
  return `${tag("b", unbroken(segments.free[segment]))} free beside ${user}${tag("div", source, "faint")}`
}

function overview(frame) {
  const {holes, pending, keepers, failed} = frame
  const alike = keepers.reduce((counts, keeper) => addTo(counts, keeperDetails(frame, keeper), 1), new Map())
  const listed = [...alike]
    .slice(0, LISTED_KEEPERS)
    .map(([words, count]) => `<div class="keeper">${count > 1 ? `${count} segments: ` : ""}${words}</div>`)
  return (
    tag("h4", failed ? "At the OOM" : "At the cursor") +
    facts([
      ["Failed allocation", failed && size(failed)],
      ["Free", `${size(holes.bytes)} in ${counted(holes.count, "hole")}`],
      ["Largest holes", holes.largest.map((hole) => size(hole.size).replace(" ", "\u00a0")).join(", ")],
      ["In unused segments", size(holes.in_unused_segments)],
      ["Pending free", pending && size(pending)],
    ]) +
    (listed.length ? tag("h4", "Mostly empty segments") + listed.join("") : "") +
    hint("A tensor needs one contiguous free block (a hole). Click a block for its details, and scroll to zoom.")
  )
}

// Left and Right go through the blocks as they are drawn, and Up and Down through the segments.
function mapKeys(frame, {key}) {
  const {shapes, selected_place: selected, cursor} = frame
  const {boxes} = arrange(frame)
  const place = (i) => boxes[shapes.segment[i]]
  const order = [...shapes.block.keys()].sort(
    (a, b) => place(a).top - place(b).top || place(a).left - place(b).left || a - b,
  )
  const at = order.findLastIndex((i) => shapes.segment[i] === selected?.segment && shapes.offset[i] <= selected.offset)
  const rowStarts = order.filter((i) => shapes.offset[i] === 0)
  const row = rowStarts.findIndex((i) => shapes.segment[i] === selected?.segment)
  const choices = {
    ArrowRight: order[at + 1],
    ArrowLeft: order[at - 1],
    ArrowDown: rowStarts[row + 1],
    ArrowUp: rowStarts[row - 1],
    Escape: null,
  }
  if (choices[key] !== undefined) act({block: shapes.block[choices[key]] ?? null, cursor})
  return key in choices
}

const panel = {
  reasons: {
    no_device: "No GPU memory has been recorded, so there are no segments.",
    cpu: "CPU tensors have no segments: PyTorch caches memory only on a GPU. The Owners tab shows who holds this memory.",
    counters: "This allocator reports totals, but no addresses. PyTorch's default allocator has the map.",
    totals_only: "This file records reserved memory, but no addresses. A recording or a memory snapshot has the map.",
    nothing_reserved:
      "PyTorch had reserved nothing on this device at the cursor. Click a later moment on the timeline.",
    trimmed: TRIMMED,
  },

  input: {map: {key: mapKeys}, picture: {key: timeKeys}},

  draw(frame) {
    drawMap(frame)
    const narrowed = tag("span", "Drawn near the cursor only: the whole span is too long.", "faint")
    set(parts.summary, {text: frame.picture_narrowed ? narrowed : legend(frame)})
    set(parts.side, {text: holdersDetails(frame.holders) + (frame.block ? blockDetails(frame.block) : overview(frame))})
  },

  // A click just above or below a thin row still selects it.
  tap({shapes, cursor}, {x, y}) {
    const {left, right, top, bottom} = parts.blocks.data
    const distance = (i) => Math.max(top[i] - y, y - bottom[i])
    const [hit] = [...left.keys()]
      .filter((i) => left[i] <= x && x <= right[i] && distance(i) < 2)
      .sort((a, b) => distance(a) - distance(b))
    act({block: hit === undefined ? null : shapes.block[hit], cursor})
  },

  changed: drawMap,

  // Python is told which segments are on the screen, and which part of them.
  rangesupdate(frame, {x0, x1, y0, y1}) {
    drawMap(frame)
    const seen = [...arrange(frame).boxes.entries()].filter(
      ([, {left, right, top, bottom}]) =>
        right >= x0 && left <= x1 && bottom >= Math.min(y0, y1) && top <= Math.max(y0, y1),
    )
    const shares = (x) => seen.map(([, {left, right}]) => (x - left) / (right - left))
    const [left, right] = [Math.max(Math.min(1, ...shares(x0)), 0), Math.min(Math.max(0, ...shares(x1)), 1)]
    act({zoom: {left, right, segments: seen.map(([i]) => i)}})
  },
}
