// Supplies the OwnersFrame, as gpuviz/views/panels/owners.py does live.

function ledger(page, live) {
  const {total: device, outside, others} = driverAt(page)
  const inState = (wanted) => total(page.segments.flatMap(({tiles}) => tiles.filter(({state}) => state === wanted).map((tile) => tile.size)))
  const requested = total(live.map((block) => page.history.blocks.requested[block]))
  return {total: device, outside, others, cached: inState(FREE), pending: inState(PENDING), allocated: inState(LIVE), requested}
}

// A parameter's module comes from its label, since the line that allocated it ran in no module.
function madeOf({history, ownerOf}, live) {
  const {label, size: sizes} = history.blocks
  const role = history.rolesAt(history.times[history.blocks.born[live.at(-1)]])
  const byRole = new Map()
  for (const block of live) {
    const module = label[block] >= 0 ? history.labels[label[block]] : ownerOf(block).folded_module
    const modules = byRole.get(role[block]) ?? byRole.set(role[block], new Map()).get(role[block])
    modules.set(module, (modules.get(module) ?? 0) + sizes[block])
  }
  return [...byRole].map(([index, modules]) => ({role: history.roles[index], bytes: total([...modules.values()]), modules: [...modules]}))
}

function ownersFrame(page) {
  const {history, cursor} = page
  if (!history) return {empty: "no_device"}
  if (history.isTrimmedAt(cursor)) return {empty: "trimmed"}
  const [live, steps] = [history.live(cursor), []]
  const owners = history.byOwner(live).map(({number, bytes, blocks, owner: {place, folded_module, phase, code, groups, path}}) => ({
    number, bytes, blocks, place, code, module: folded_module ?? "", phase: phase ?? "",
    slot: page.slotOf(groups[page.grouping]), path: path.map((step) => steps.push(step) - 1),
  }))
  return {
    cursor, owners, steps,
    ledger: page.entry.noSegments ? null : ledger(page, live),
    made_of: page.grouping === BY_ROLE && live.length ? madeOf(page, live) : null,
    block: blockDetails(page),
    owner: page.owner === null ? null : ownerDetails(history.owners[page.owner]),
    holders: null,
  }
}
