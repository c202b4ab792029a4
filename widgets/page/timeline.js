// Supplies the TimelineFrame, as gpuviz/views/panels/memory/timeline.py does live.

const MOST_SINGLES = 400

// The live bytes of each group in each column.
function stackedByGroup(page, moments, shown) {
  const {born, freeing, size: sizes} = page.history.blocks
  const groups = new Map()
  for (const block of page.history.held(moments[0], moments.at(-1))) {
    const [first, end] = [born, freeing].map((moment) => Math.min(after(moments, moment[block] - 1), shown))
    if (first === end) continue
    const name = page.groupOf(block)
    if (!groups.has(name)) groups.set(name, new Float64Array(moments.length + 1))
    groups.get(name)[first] += sizes[block]
    groups.get(name)[end] -= sizes[block]
  }
  for (const bytes of groups.values()) for (let c = 1; c < bytes.length; c++) bytes[c] += bytes[c - 1]
  return [...groups].map(([name, bytes]) => ({name, bytes: bytes.subarray(0, -1)}))
}

// The largest groups, with the steadiest lowest. A group keeps its colour for as long as it stays among them.
function bands(page, moments, shown) {
  const weighed = stackedByGroup(page, moments, shown).map((group) => ({group, weight: total(group.bytes.map((value) => value * value))}))
  const largest = weighed.sort((a, b) => b.weight - a.weight).slice(0, page.bands).map(({group}) => group)
  const kept = new Map([...page.slots].filter(([name]) => largest.some((group) => group.name === name)))
  const unused = [...Array(page.bands).keys()].filter((slot) => ![...kept.values()].includes(slot))
  page.slots = new Map(largest.map(({name}) => [name, kept.get(name) ?? unused.shift()]))
  const steadiness = ({bytes}) => Math.round(4 * total(bytes) / bytes.length / highest(bytes, 1))
  return largest.sort((a, b) => steadiness(b) - steadiness(a) || (a.name < b.name ? -1 : 1))
    .map((group) => ({...group, slot: page.slots.get(group.name)}))
}

// The allocations that begin or end on the screen. There are none while there are too many to tell apart.
function singles(page, moments, shown) {
  const {history} = page
  const {born, freeing, older, size: sizes} = history.blocks
  const [first, last] = page.window.map((time) => history.moment(time))
  const changing = history.held(first, last).filter((block) => born[block] > first || freeing[block] <= last)
  const blocks = page.singleBlocks = changing.length > 3 * MOST_SINGLES || new Set(moments).size > moments.length * 0.9 ? [] : changing
    .sort((a, b) => sizes[b] - sizes[a]).slice(0, MOST_SINGLES)
    .sort((a, b) => Math.max(born[a], first) - Math.max(born[b], first) || freeing[b] - freeing[a])
  const column = (value) => Float64Array.from(blocks, value)
  const life = (block) => history.times[freeing[block]] - history.times[born[block]]
  return !blocks.length ? null : {
    size: column((block) => sizes[block]),
    slot: column((block) => page.slotOf(page.groupOf(block))),
    first: column((block) => Math.min(after(moments, born[block] - 1), shown)),
    end: column((block) => Math.min(after(moments, freeing[block] - 1), shown)),
    life: column((block) => older[block] || life(block) === Infinity ? -1 : life(block) / 1e9),
    summary: blocks.map((block) => page.ownerOf(block).summary),
  }
}

// The bytes outside PyTorch at each column's left edge, less those of other processes.
function outsideColumns({entry: {driver}}, edges) {
  return edges.slice(0, -1).map((edge) => {
    const sample = driver.findLast(({time}) => time <= edge)
    return Math.max(sample ? sample.outside - sample.others : 0, 0)
  })
}

// The part of the frame that does not depend on the cursor.
function timelineColumns(page) {
  const {history, window: [start, end], entry: {extent: [first, last, latest]}} = page
  const count = Math.floor(Math.min(Math.max(page.named("timeline").inner_width || 900, 200), 1600) / page.columnPixels)
  const edges = page.edges(count)
  const shown = Math.min(after(edges, latest), count)
  const {moments, allocated, reserved} = history.columns(edges)
  return {
    start: page.position(start), end: page.position(end), latest: page.position(latest), on_gpu: history.onGpu,
    zoomed: page.position(end) - page.position(start) < (page.position(last) - page.position(first)) * 0.99,
    allocated: allocated.fill(0, shown), reserved: reserved.fill(0, shown), outside: outsideColumns(page, edges),
    bands: bands(page, moments, shown), singles: singles(page, moments, shown), prediction: null,
  }
}

function timelineFrame(page) {
  if (!page.history) return {empty: "no_memory"}
  const inputs = [page.devices.indexOf(page.entry), page.grouping, page.named("timeline").inner_width, ...page.window].join()
  if (page.timeline?.inputs !== inputs) page.timeline = {inputs, columns: timelineColumns(page)}
  return {...page.timeline.columns, cursor: page.position(page.cursor), elapsed: page.cursor / 1e9, limit: driverAt(page).limit}
}

// Selects the allocation that was clicked, and puts the cursor at the nearest moment of its life.
function selectSingle(page, {single, x}) {
  const {blocks, times} = page.history
  const block = page.singleBlocks[single]
  const wanted = Math.min(Math.max(page.time(x), times[blocks.born[block]]), times[blocks.freeing[block]] - 1)
  page.set({wanted, tile: {block, address: blocks.address[block], size: blocks.size[block]}, owner: null})
}
