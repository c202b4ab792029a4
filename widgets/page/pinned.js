// Supplies the PinnedFrame, as gpuviz/views/panels/memory/pinned.py does live.

// For each column, the value of `standing` when it begins, or any higher value of `peaks` inside it.
function highestByColumn(edges, times, standing, peaks) {
  const values = edges.slice(0, -1).map((time) => standing[after(times, time) - 1] ?? 0)
  for (let i = after(times, edges[0]); times[i] <= edges.at(-1); i++) {
    const c = Math.min(after(edges, times[i] - 0.5), values.length) - 1
    values[c] = Math.max(values[c], peaks[i])
  }
  return values
}

function pinnedCounters({pinned: {samples, history, sawEveryPin}, cursor}, live) {
  let at = after(samples.time, cursor) - 1
  let in_use = samples.in_use[at] < 0 ? null : samples.in_use[at] ?? 0
  if (live && sawEveryPin) {
    in_use = total(live.map((block) => history.blocks.size[block]))
    // Something was pinned since the last sample, so the next one is closer to the truth.
    if (in_use > (samples.held[at] ?? 0) && at + 1 < samples.time.length) at++
  }
  const known = (name) => Math.max(samples[name][at] ?? 0, 0)
  return {held: Math.max(known("held"), in_use), in_use, blocks: known("blocks"), pin_calls: known("pin_calls"), pin_time: known("pin_ns") / 1e9}
}

function pinnedSites(history, live) {
  const sites = new Map()
  for (const {owner: {place, folded_module, phase}, bytes, blocks} of history.byOwner(live)) {
    const name = [place, folded_module, phase].join("\n")
    const site = sites.get(name) ?? {bytes: 0, blocks: 0}
    sites.set(name, {place, bytes: site.bytes + bytes, blocks: site.blocks + blocks})
  }
  return [...sites.values()].sort((a, b) => b.bytes - a.bytes)
}

function pinnedFrame(page) {
  if (!page.pinned) return {empty: page.entry.nothingPinned}
  const {pinned: {samples, history, sawEveryPin}, window: [start, end], cursor} = page
  const edges = page.edges(page.pinnedColumns)
  const held = highestByColumn(edges, samples.time, samples.held, samples.peak_held)
  const blocks = history?.columns(edges).allocated
  const live = history && !history.isTrimmedAt(cursor) ? history.live(cursor) : null
  return {
    start: page.position(start), end: page.position(end), latest: page.position(page.entry.extent[2]),
    held: held.map((bytes, c) => Math.max(bytes, blocks?.[c] ?? 0)),
    in_use: blocks && sawEveryPin ? blocks : highestByColumn(edges, samples.time, samples.in_use, samples.in_use),
    counters: pinnedCounters(page, live),
    sites: live ? pinnedSites(history, live).slice(0, page.mostPinnedSites) : [],
    rounding: total((live ?? []).map((block) => history.blocks.size[block] - history.blocks.requested[block])),
  }
}
