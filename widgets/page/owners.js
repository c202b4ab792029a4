// Works out the OwnersFrame, as gpuviz/views/panels/memory/owners.py does.

function ledger(scene) {
  const {
    history,
    layout: {segments, tiles},
  } = scene
  const {total: device, outside, others} = driverAt(scene)
  const [live, free] = [inState(tiles, STATE.live), inState(tiles, STATE.free)]
  return {
    total: device,
    outside,
    others,
    cached: bytesOf(free),
    pooled: bytesOf(free.filter(({segment}) => history.origins[segments[segment].origin].pool)),
    pending: bytesOf(inState(tiles, STATE.pending_free)),
    allocated: bytesOf(live),
    requested: total(live.map(({block}) => history.blocks.requested[block])),
  }
}

// A parameter's module comes from its label, since the line that allocated it ran in no module.
function madeOf(history, live) {
  const [{label, owner, size: sizes}, byRole] = [history.blocks, new Map()]
  history.roles(live).forEach((role, i) => {
    const module = label[live[i]] >= 0 ? history.labels[label[live[i]]] : history.owners[owner[live[i]]].folded_module
    addTo(entryOf(byRole, history.groupings.role.names[role], new Map()), module, sizes[live[i]])
  })
  return [...byRole].map(([role, modules]) => ({role, bytes: total([...modules.values()]), modules: [...modules]}))
}

function byLayer(history, parts) {
  const layerOf = new Map(history.layers)
  return parts.flatMap(({role, modules}) => {
    const layers = new Map()
    for (const [module, bytes] of modules) if (module) addTo(layers, layerOf.get(module), bytes)
    return [...layers].map(([layer, bytes]) => [layer, role, bytes])
  })
}

// Each owner's blocks, largest owner first.
function byOwner({blocks: {owner, size: sizes}}, live) {
  const owned = new Map()
  for (const block of live) entryOf(owned, owner[block], []).push(block)
  return [...owned]
    .map(([number, blocks]) => ({number, blocks, bytes: total(pick(sizes, blocks))}))
    .sort((a, b) => b.bytes - a.bytes || a.number - b.number)
}

// Owners that differ only in their layer's number share a row.
function ownerRows({history, palette}, live) {
  const [rows, steps] = [new Map(), new Map()]
  for (const {number, blocks, bytes} of byOwner(history, live)) {
    const {place, folded_module, phase, code, link, path: lines} = history.owners[number]
    const path =
      rows.size < MOST_PATHS
        ? lines.map((step) => entryOf(steps, JSON.stringify(step), {step, index: steps.size}).index)
        : []
    const row = entryOf(rows, JSON.stringify([place, folded_module, phase, path]), {
      number,
      bytes: 0,
      blocks: 0,
      slot: palette.ofOwner(number),
      place,
      module: folded_module ?? "",
      phase: phase ?? "",
      code,
      link,
      path,
      tensors: new Map(),
    })
    row.bytes += bytes
    row.blocks += blocks.length
    for (const block of blocks) {
      const [form] = history.tensors[history.blocks.tensor[block]]
      if (form) addTo(row.tensors, form, history.blocks.size[block])
    }
  }
  return {
    owners: [...rows.values()].map((row) => ({...row, tensors: Object.fromEntries(row.tensors)})),
    steps: [...steps.values()].map(({step}) => step),
  }
}

function ownersFrame(scene) {
  const {history, cursor, focus} = scene
  if (!history) return {empty: "no_device"}
  if (history.isTrimmedAt(cursor)) return {empty: "trimmed"}
  const live = history.live(cursor)
  const parts = madeOf(history, live)
  return {
    cursor,
    ...ownerRows(scene, live),
    ledger: scene.layout && ledger(scene),
    made_of: scene.palette.stackBy === "role" && parts.length ? parts : null,
    layers: focus.panes.owners === LAYERS_PANE ? byLayer(history, parts) : null,
    block: blockDetails(scene),
    owner: focus.owner === null ? null : ownerDetails(history.owners[focus.owner]),
    holders: null,
  }
}
