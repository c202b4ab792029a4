// Draws a SegmentsFrame: one row for each segment, grouped by pool and stream. A row's height follows its size.

const HEADING_PX = 17
const LIVE = 0

// The top and bottom of each segment's row in pixels, and the heading of each group.
function arrange({segments, headings}) {
  const [height, sizes] = [parts.map.height, segments.size]
  const names = [...new Set(Array.from(segments.heading, (index) => headings[index]))].sort()
  const gap = Math.min(HEADING_PX, height / 2 / names.length)
  const room = height - gap * names.length
  const least = Math.min(9, (room * 0.5) / sizes.length)
  const scale = (room - least * sizes.length) / total(sizes)
  const rows = []
  let y = 0
  const groups = names.map((name) => {
    const members = [...sizes.keys()]
      .filter((i) => headings[segments.heading[i]] === name)
      .sort((a, b) => sizes[b] - sizes[a])
    const group = {
      y: (y += gap),
      text: `${name}: ${size(total(members.map((i) => sizes[i])))} in ${counted(members.length, "segment")}`,
    }
    for (const i of members) {
      const tall = least + sizes[i] * scale
      rows[i] = {top: y, bottom: y + tall - Math.min(tall / 8, 2)}
      y += tall
    }
    return group
  })
  return {rows, groups: gap > 10 ? groups : []}
}

function drawMap(frame) {
  const {segments, shapes, holes} = frame
  const {rows, groups} = arrange(frame)
  const box = (place) => {
    const [left, right] = [place.offset, place.offset + place.size].map((bytes) => bytes / segments.size[place.segment])
    return {...place, ...rows[place.segment], left, right}
  }
  setRows(
    parts.blocks,
    Array.from(shapes.segment, (segment, i) => ({
      ...box({segment, offset: shapes.offset[i], size: shapes.size[i]}),
      state: shapes.state[i],
      count: shapes.count[i],
      age: shapes.age[i],
      summary: frame.summaries[shapes.summary[i]],
      segment_size: segments.size[segment],
      registered: segments.registered[segment],
      colour: shapes.state[i] === LIVE ? shapes.slot[i] : look.OTHER + shapes.state[i],
    })),
  )
  setRows(parts.headings, groups)
  setRows(parts.buffers, frame.buffers.map(box))
  setRows(
    parts.registered,
    rows.filter((_, i) => segments.registered[i]),
  )
  const outlined = [
    [holes.largest[0], look.INK],
    [frame.selected_place, look.CURSOR],
  ].filter(([place]) => place)
  setRows(
    parts.outlines,
    outlined.map(([place, colour]) => ({...box(place), colour})),
  )
}

function legend({holes, buffers, segments, thinned}) {
  return items([
    key(look.FREE, thinned ? "free, or left out" : "free"),
    key(look.PENDING, "pending free"),
    buffers.length && key(look.INK, "in a collective", "hatched"),
    segments.registered.some(Boolean) && key(look.REGISTERED, "NCCL-registered (inferred)", "line"),
    figure(size(holes.largest[0]?.size ?? 0), "largest hole"),
  ])
}

function overview({holes, pending}) {
  return (
    tag("h4", "At the cursor") +
    facts([
      ["Free", `${size(holes.bytes)} in ${counted(holes.count, "hole")}`],
      ["Largest holes", holes.largest.map((hole) => size(hole.size).replace(" ", "\u00a0")).join(", ")],
      ["In unused segments", size(holes.in_unused_segments)],
      ["Pending free", size(pending)],
    ]) +
    hint("Click a block for its size, age, module and stack. Scroll to zoom. The largest hole is outlined.")
  )
}

// Left and Right go through the blocks in address order, and Up and Down through the rows.
function mapKeys(frame, {key}) {
  const {shapes, selected_place: selected, cursor} = frame
  const {rows} = arrange(frame)
  const place = (i) => rows[shapes.segment[i]].top
  const order = [...shapes.block.keys()].sort((a, b) => place(a) - place(b) || a - b)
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
    no_device: "Each GPU segment will be a row here.",
    cpu: "CPU tensors have no segments: PyTorch caches memory only on a GPU. The Owners tab shows who holds this memory.",
    counters: "This allocator tells how much it holds, but not where. PyTorch's default allocator has the map.",
    totals_only:
      "This source tells how much was reserved, but not where. A recording or a memory snapshot has the map.",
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

  rangesupdate(frame, {x0, x1, y0, y1}) {
    const {rows} = arrange(frame)
    const segments = [...rows.keys()].filter(
      (i) => rows[i].bottom >= Math.min(y0, y1) && rows[i].top <= Math.max(y0, y1),
    )
    act({zoom: {left: x0, right: x1, segments}})
  },
}
