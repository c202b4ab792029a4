// The Owners tab, as views/owners.py and views/flame.py draw it.

function ledger({history, cursor}, segments, live) {
  const allocated = total(live.map((block) => history.blocks.size[block]))
  if (!history.segmented) return [[0, "Tensors", allocated]]
  const driver = history.driver.findLast(({time}) => time <= cursor) ?? history.driver[0]
  const inState = (wanted) => total(segments.flatMap(({tiles}) => tiles.filter(({state}) => state === wanted).map((tile) => tile.size)))
  const [reserved, requested] = [total(segments.map((s) => s.size)), total(live.map((block) => history.blocks.requested[block]))]
  const free = driver.total === null || driver.outside === null ? null : Math.max(driver.total - driver.outside - reserved, 0)
  return [
    [0, "Device", driver.total], [1, "Free", free], [1, "Outside PyTorch", driver.outside], [1, "Reserved", reserved],
    [2, "Cached", inState(FREE)], [2, "Pending free", inState(PENDING)], [2, "Allocated", allocated],
    [3, "Rounding", allocated - requested], [3, "Tensors", requested],
  ]
}

function flameBoxes(page, holdings) {
  const root = {bytes: 0, children: new Map()}
  for (const {block, bytes} of holdings) {
    const {steps} = page.ownerOf(block)
    let branch = root
    root.bytes += bytes
    for (let i = 0; i < steps.length; i += 2) {
      if (!branch.children.has(steps[i])) branch.children.set(steps[i], {block, text: steps[i + 1], bytes: 0, children: new Map()})
      branch = branch.children.get(steps[i])
      branch.bytes += bytes
    }
  }
  const {start, end} = page.named("flame-graph").x_range
  const boxes = []
  const visit = (branch, at, depth) => {
    for (const [name, child] of [...branch.children].sort((a, b) => b[1].bytes - a[1].bytes)) {
      const share = child.bytes / root.bytes
      if (share < 0.002) return
      const [left, right] = [Math.max(at, start), Math.min(at + share, end)]
      const room = Math.floor(((right - left) / (end - start) * (Math.min(innerWidth, 1500) - 330) - 6) / 6.4)
      const label = `${name}  ${child.text}`
      const leadsToOne = child.children.size < 2 && [...child.children.values()].every(({children}) => !children.size)
      if (left < right) boxes.push({
        left, right, top: depth, bottom: depth + 1, middle: depth + 0.5, name: `${name}\n${child.text}`, bytes: child.bytes, owner: child.block,
        colour: page.look.TINTS.at(leadsToOne ? page.slotOf(child.block) : -1),
        label: label.length <= room ? label : room > 3 ? `${label.slice(0, room - 1)}…` : "",
      })
      visit(child, at, depth + 1)
      at += share
    }
  }
  visit(root, 0, 0)
  return boxes
}

// Blocks that share a key become one holding, which one of them stands for. Largest first.
function gathered(holdings, keyOf) {
  const merged = new Map()
  for (const {block, bytes, blocks} of holdings) {
    const entry = merged.get(keyOf(block)) ?? {block, bytes: 0, blocks: 0}
    merged.set(keyOf(block), {...entry, bytes: entry.bytes + bytes, blocks: entry.blocks + blocks})
  }
  return [...merged.values()].sort((a, b) => b.bytes - a.bytes)
}

function drawOwners(page, segments) {
  const {history, named} = page
  const live = history.live(page.cursor)
  const holdings = gathered(live.map((block) => ({block, bytes: history.blocks.size[block], blocks: 1})), page.ownerOf)
  const sites = gathered(holdings, (block) => ["place", "folded", "phase"].map((name) => page.ownerOf(block)[name]).join("\n"))
  setRows(named("owners"), sites.map(({block, bytes, blocks}) => ({
    ...page.ownerOf(block), module: page.ownerOf(block).folded, mib: bytes / 2 ** 20, blocks, owner: block, colour: page.look.OWNERS[page.slotOf(block)],
  })))
  page.boxes = flameBoxes(page, holdings)
  setRows(named("flame"), page.boxes)
  named("flame-graph").y_range.start = highest(page.boxes.map(({bottom}) => bottom), page.look.flameRows)
  const {owner, tile} = page
  const chosen = tile ? tileDetails(page, tile) : owner ? tag("h4", owner.place) + facts([["Module", owner.folded], ["Phase", owner.phase]]) + owner.stack : ""
  const account = tag("h4", `At the cursor: ${size(total(holdings.map(({bytes}) => bytes)))} live`) + ledgerTable(ledger(page, segments, live))
  named("owner-details").text = chosen + account + (chosen ? "" : tag("p", "Click a row or a box for its stack.", "faint"))
}
