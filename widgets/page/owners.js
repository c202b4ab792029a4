// Supplies the OwnersFrame, as gpuviz/views/panels/memory/owners.py does live.

function ledger(page, live) {
  const {total: device, outside, others} = driverAt(page)
  const inState = (wanted, segments = page.segments) =>
    total(segments.flatMap(({tiles}) => tiles.filter(({state}) => state === wanted).map((tile) => tile.size)))
  const pooled = inState(FREE, page.segments.filter(({pool}) => pool))
  const requested = total(live.map((block) => page.history.blocks.requested[block]))
  return {total: device, outside, others, cached: inState(FREE), pooled, pending: inState(PENDING), allocated: inState(LIVE), requested}
}

// A parameter's module comes from its label, since the line that allocated it ran in no module.
function madeOf({history, ownerOf}, live) {
  const {label, size: sizes} = history.blocks
  const role = history.rolesAt(history.times[history.blocks.born[live.at(-1)]])
  const byRole = new Map()
  for (const block of live) {
    const module = label[block] >= 0 ? history.labels[label[block]] : ownerOf(block).folded_module
    const modules = byRole.get(role[block]) ?? byRole.set(role[block], new Map()).get(role[block])
    addTo(modules, module, sizes[block])
  }
  return [...byRole].map(([index, modules]) => ({role: history.roles[index], bytes: total([...modules.values()]), modules: [...modules]}))
}

function layers(page, live) {
  const layerOf = new Map(page.history.layers)
  return madeOf(page, live).flatMap(({role, modules}) => modules.filter(([name]) => name).map(([name, bytes]) => [layerOf.get(name), role, bytes]))
}

function formsByOwner({blocks, tensors}, live) {
  const found = new Map()
  for (const block of live) {
    const [owner, [form]] = [blocks.owner[block], tensors[blocks.tensor[block]]]
    if (form) addTo(found.get(owner) ?? found.set(owner, new Map()).get(owner), form, blocks.size[block])
  }
  return found
}

function ownersFrame(page) {
  const {history, cursor} = page
  if (!history) return {empty: "no_device"}
  if (history.isTrimmedAt(cursor)) return {empty: "trimmed"}
  const [live, steps] = [history.live(cursor), []]
  const forms = formsByOwner(history, live)
  const owners = history.byOwner(live).map(({number, bytes, blocks, owner: {place, folded_module, phase, code, groups, path}}) => ({
    number, bytes, blocks, place, code, module: folded_module ?? "", phase: phase ?? "", tensors: Object.fromEntries(forms.get(number) ?? []),
    slot: page.slotOf(groups[page.grouping]), path: path.map((step) => steps.push(step) - 1),
  }))
  return {
    cursor, owners, steps,
    ledger: page.entry.noSegments ? null : ledger(page, live),
    made_of: page.grouping === BY_ROLE && live.length ? madeOf(page, live) : null,
    layers: page.named("layers").visible ? layers(page, live) : null,
    block: blockDetails(page),
    owner: page.owner === null ? null : ownerDetails(history.owners[page.owner]),
    holders: null,
  }
}
