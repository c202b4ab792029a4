// The memory timeline, as views/timeline.py draws it.

const MOST_SINGLES = 400

// Live bytes of each group in each column.
function stackedByGroup({history, grouping}, moments) {
  const {born, freeing, owner, size} = history.blocks
  const groups = new Map()
  for (const block of history.held(moments[0], moments.at(-1))) {
    const [first, last] = [after(moments, born[block] - 1), after(moments, freeing[block] - 1)]
    if (first === last) continue
    const name = history.owners[owner[block]][grouping]
    if (!groups.has(name)) groups.set(name, new Float64Array(moments.length + 1))
    groups.get(name)[first] += size[block]
    groups.get(name)[last] -= size[block]
  }
  for (const bytes of groups.values()) for (let c = 1; c < bytes.length; c++) bytes[c] += bytes[c - 1]
  return [...groups].map(([name, bytes]) => ({name, bytes, weight: total(bytes.map((value) => value * value))}))
}

// A group keeps its colour while it stays among the largest.
function assignColours(page, names) {
  const kept = new Map([...page.slots].filter(([name]) => names.includes(name)))
  const unused = [...page.look.OWNERS.keys()].filter((slot) => ![...kept.values()].includes(slot))
  page.slots = new Map(names.map((name) => [name, kept.get(name) ?? unused.shift()]))
}

// Allocations that begin or end on the screen, as rectangles; none while there are too many to tell apart.
function singles(page, {moments, allocated}, edges) {
  const {history} = page
  const {born, freeing, size: bytes} = history.blocks
  const [first, last] = page.window.map((time) => history.moment(time))
  if (last - first > 6 * MOST_SINGLES) return {blocks: [], pieces: []}
  const blocks = history.held(first, last).filter((block) => born[block] > first || freeing[block] <= last)
    .sort((a, b) => bytes[b] - bytes[a]).slice(0, MOST_SINGLES)
    .sort((a, b) => Math.max(born[a], first) - Math.max(born[b], first) || freeing[b] - freeing[a])
  const [pieces, open] = [[], []]
  moments.forEach((moment, c) => {
    const live = [...blocks.keys()].filter((i) => born[blocks[i]] <= moment && moment < freeing[blocks[i]])
    let bottom = allocated[c] - total(live.map((i) => bytes[blocks[i]]))
    for (const i of edges[c] * 1e9 <= history.extent[2] ? live : []) {
      const top = bottom + bytes[blocks[i]]
      if (open[i]?.bottom !== bottom || open[i].end !== c) {
        pieces.push(open[i] = {left: edges[c], bottom, top, start: c, block: i, slot: page.slotOf(blocks[i]), alpha: i % 2 ? 0.72 : 0.95})
      }
      Object.assign(open[i], {right: edges[c + 1], end: c + 1})
      bottom = top
    }
  })
  return {blocks, pieces}
}

function drawTimeline(page) {
  const {history, look, named, window: [start, end]} = page
  const count = Math.max(Math.round(innerWidth / 2.4), 200)
  const edges = Float64Array.from({length: count + 1}, (_, c) => (start + (end - start) * c / count) / 1e9)
  const columns = history.columns(start, end, count)
  const other = look.OWNERS.length - 1
  const steadiness = ({bytes}) => Math.round(4 * total(bytes) / count / highest(bytes, 1))
  const bands = stackedByGroup(page, columns.moments).sort((a, b) => b.weight - a.weight).slice(0, other)
  assignColours(page, bands.map(({name}) => name))
  bands.sort((a, b) => steadiness(b) - steadiness(a) || a.name.localeCompare(b.name))
  const rest = edges.map((_, c) => (columns.allocated[c] ?? 0) - total(bands.map(({bytes}) => bytes[c])))
  const stack = [...bands.map((band) => ({...band, slot: page.slots.get(band.name)})), {name: "everything else", bytes: rest, slot: other}]

  const {blocks, pieces} = page.singles = singles(page, columns, edges)
  const past = (values, otherwise = 0) => edges.map((x, c) => x * 1e9 <= history.extent[2] ? values[Math.min(c, count - 1)] : otherwise)
  const data = {x: edges, next: edges.map((x, c) => edges[c + 1] ?? x), allocated: past(columns.allocated), reserved: past(columns.reserved, NaN)}
  look.OWNERS.forEach((_, slot) => ["low", "high", "bytes"].forEach((name) => data[name + slot] = new Float64Array(count + 1)))
  let floor = new Float64Array(count + 1)
  for (const {bytes, slot} of stack) {
    const band = bytes.slice()
    for (const piece of pieces) if (piece.slot === slot) for (let c = piece.start; c < piece.end; c++) band[c] -= piece.top - piece.bottom
    Object.assign(data, {[`bytes${slot}`]: past(bytes), [`low${slot}`]: floor, [`high${slot}`]: floor = past(band.map((value, c) => value + floor[c]))})
  }
  named("timeline-columns").data = {...data, hover: pieces.length ? floor : past(columns.reserved)}
  setRows(named("timeline-singles"), pieces)
  setRows(named("timeline-blocks"), blocks.map((block) => {
    const [born, freeing] = [history.blocks.born[block], history.blocks.freeing[block]].map((moment) => history.times[moment])
    return {size: history.blocks.size[block], life: born && freeing < Infinity ? (freeing - born) / 1e9 : -1, name: page.ownerOf(block).summary}
  }))

  page.zoomedIn = pieces.length > 0 && end - start < (history.extent[1] - history.extent[0]) * 0.99
  const top = highest(page.zoomedIn ? columns.allocated : [...columns.reserved, ...columns.allocated], 1024)
  const lowest = Math.min(...floor)
  const bottom = page.zoomedIn ? Math.max(lowest - (top - lowest) * 0.12 - 1024, 0) : 0
  named("timeline").y_range.setv({start: bottom, end: top + (top - bottom) * 0.22})
  const legend = stack.filter(({bytes}) => bytes.some((value) => value > 0)).reverse()
  setRows(named("legend"), legend)
  const keys = legend.map(({slot, name}) => key(look.OWNERS[slot], name))
  named("timeline-legend").text = items(history.onGpu ? [...keys, key(look.INK, "reserved", "line")] : keys)
}

function singleAt(page, {x, y}) {
  const piece = page.singles.pieces.find(({left, right, bottom, top}) => left <= x && x < right && bottom <= y && y < top)
  if (!piece) return null
  const block = page.singles.blocks[piece.block]
  return {block, address: page.history.blocks.address[block], size: page.history.blocks.size[block]}
}
