// Works out the TimelineFrame, as gpuviz/views/panels/memory/timeline.py does.

// Gives the largest groups a colour each, which a group keeps while it stays among them. A role's is fixed.
class Palette {
  constructor(history, stackBy) {
    const fixed = stackBy === "role" ? history.groupings.role.names.map((role, i) => [i, ROLE_SLOTS[role]]) : []
    Object.assign(this, {history, stackBy, slots: new Map(fixed)})
  }

  assign(groups) {
    if (this.stackBy === "role") return
    const kept = new Map([...this.slots].filter(([group]) => groups.includes(group)))
    const unused = indexes(0, BANDS).filter((slot) => ![...kept.values()].includes(slot))
    this.slots = new Map(groups.map((group) => [group, kept.get(group) ?? unused.shift()]))
  }

  ofOwner(number) {
    return this.slots.get(this.history.groupings[this.stackBy].ofOwner[number]) ?? OTHER_SLOT
  }

  // A hole is given as undefined, and gets the colour of no group.
  ofBlocks(blocks) {
    const {history, stackBy} = this
    const groups =
      stackBy === "role"
        ? history.roles(blocks)
        : blocks.map((block) => history.groupings[stackBy].ofOwner[history.blocks.owner[block]])
    return groups.map((group) => this.slots.get(group) ?? OTHER_SLOT)
  }
}

// Steady groups go at the bottom.
function bands({history, palette}, {groups}) {
  const {names, captions} = history.groupings[palette.stackBy]
  const steadiness = ({bytes}) => rounded((STEADINESS_GRADES * (total(bytes) / bytes.length)) / highest(bytes, 1))
  const height = (band) => (palette.stackBy === "role" ? Object.keys(ROLE_SLOTS).indexOf(band.name) : -steadiness(band))
  return groups
    .map(({group, bytes}) => ({
      name: names[group],
      caption: captions?.[group] ?? "",
      slot: palette.slots.get(group),
      bytes,
    }))
    .sort((a, b) => height(a) - height(b) || ascending(a.name, b.name))
}

// The allocations that begin or end on the screen, lowest first. It is null while there are too many to tell apart.
function singleBlocks({history, entry, span}, {time, allocated}) {
  const [{born, freeing, size: sizes}, start, end] = [history.blocks, span[0], Math.min(span[1], entry.latest)]
  const chunks = after(history.starts, end) - Math.max(notBefore(history.starts, start) - 1, 0)
  if (chunks > SINGLES_UP_TO.chunks || new Set(time).size > time.length * SINGLES_UP_TO.busyShare) return null
  const changing =
    chunks > 0 ? history.held(start, end).filter((block) => born[block] > start || freeing[block] <= end) : []
  if (changing.length > SINGLES_UP_TO.blocks) return null
  const peak = highest(allocated)
  return changing
    .filter((block) => sizes[block] * SINGLES_UP_TO.thinnest >= peak)
    .sort((a, b) => sizes[b] - sizes[a])
    .slice(0, MOST_SINGLES)
    .map((block) => history.block(block, end))
    .sort((a, b) => Math.max(a.born, start) - Math.max(b.born, start) || ascending(b.freeing, a.freeing))
}

function singles({history, palette}, blocks, {time}) {
  const isLive =
    ({born, freeing}) =>
    (moment) =>
      moment !== null && born <= moment && moment < freeing
  const column = (value) => Float64Array.from(blocks, value)
  return {
    size: column((block) => block.size),
    slot: Uint8Array.from(palette.ofBlocks(blocks.map(({index}) => index))),
    first: column((block) => Math.max(time.findIndex(isLive(block)), 0)),
    end: column((block) => time.findLastIndex(isLive(block)) + 1),
    life: column(({born, freeing}) => (Number.isFinite(freeing - born) ? (freeing - born) / 1e9 : -1)),
    summary: blocks.map(({owner}) => history.owners[owner].summary),
  }
}

// The part of the frame that does not depend on the cursor, and the blocks that its single allocations stand for.
function timelineColumns(scene) {
  const {
    history,
    scale,
    palette,
    span,
    focus,
    entry: {latest, driver},
  } = scene
  const count = Math.floor(focus.width / COLUMN_PX)
  const [columns, edges] = [
    sampleColumns(history, scale, palette.stackBy, span, count),
    scale.edges(...span, count).slice(0, -1),
  ]
  const future = after(edges, latest)
  for (const values of [columns.allocated, columns.reserved, ...columns.groups.map(({bytes}) => bytes)])
    values.fill(0, future)
  columns.time.fill(null, future)
  palette.assign(columns.groups.map(({group}) => group))
  const blocks = singleBlocks(scene, columns)
  const figures = {
    allocated: columns.allocated,
    reserved: columns.reserved,
    outside: Float64Array.from(edges, (edge) => driver.ownOutside[after(driver.time, edge) - 1] ?? 0),
    bands: bands(scene, columns),
    singles: blocks && singles(scene, blocks, columns),
  }
  return {figures, blocks}
}

const oomAt = ({entry: {ooms}, cursor}) => ooms.find(({time}) => time === cursor)

function atCursor({history, palette: {stackBy}, cursor, columns}) {
  if (history.isTrimmedAt(cursor)) return null
  const groups = liveByGroup(history, stackBy, [Math.max(cursor, history.starts[0])])
  const held = new Map(groups.map(({group, bytes}) => [history.groupings[stackBy].names[group], bytes[0]]))
  return {allocated: total([...held.values()]), bands: columns.figures.bands.map(({name}) => held.get(name) ?? 0)}
}

function timelineFrame(scene) {
  const {
    history,
    scale,
    span: [start, end],
    cursor,
    entry,
    focus,
  } = scene
  if (!history) return {empty: "no_memory"}
  return {
    start: scale.seconds(start),
    end: scale.seconds(end),
    latest: scale.seconds(entry.latest),
    cursor: scale.seconds(cursor),
    elapsed: cursor / 1e9,
    zoomed: focus.window !== null,
    moment: oomAt(scene) ? "oom" : cursor === entry.peakAt ? "peak" : null,
    is_held: false,
    at_cursor: atCursor(scene),
    phases: (focus.step?.phases ?? []).map(([name, ...span]) => [name, ...span.map((time) => scale.seconds(time))]),
    on_gpu: history.onGpu,
    limit: entry.limit,
    ...scene.columns.figures,
    prediction: predictionKey(scene),
  }
}
