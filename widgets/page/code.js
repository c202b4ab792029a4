// Works out the CodeFrame, as gpuviz/views/panels/memory/code.py does. The lines and their peaks come from Python.

const largestForms = (forms) =>
  [...(forms ?? [])].sort((a, b) => b[1] - a[1] || ascending(a[0], b[0])).slice(0, MOST_FORMS)

function chosenLine({focus: {line, block, owner}}, {sources, keys}) {
  const innermost = keys[block ? block.owner : owner]?.[0]
  for (const [index, {file, lines}] of sources.entries()) {
    const at = lines.findIndex(({key, called}) => (line ? called === line[1] : key === innermost))
    if (line ? line[0] === file : at >= 0) return [index, at < 0 ? null : at]
  }
  return [0, null]
}

function codeFrame(scene) {
  const {history, cursor, entry} = scene
  if (entry.code.empty) return entry.code
  if (history.isTrimmedAt(cursor)) return {empty: "trimmed"}
  const [{sources, keys, is_complete}, [shown, selected]] = [entry.code, chosenLine(scene, entry.code)]
  const sourceOf = new Map(sources.flatMap(({lines}, index) => lines.map(({key}) => [key, index])))
  const [held, own, bySource, tensors] = [new Map(), new Map(), new Map(), new Map()]
  for (const {number, blocks, bytes} of byOwner(history, history.live(cursor))) {
    const path = keys[number] ?? []
    addTo(own, path[0] ?? -1, bytes)
    for (const index of new Set(path.map((key) => sourceOf.get(key)))) addTo(bySource, index, bytes)
    for (const key of path.filter((key) => sourceOf.get(key) === shown)) {
      addTo(held, key, bytes)
      for (const block of blocks) {
        const [form] = history.tensors[history.blocks.tensor[block]]
        if (form) addTo(entryOf(tensors, key, new Map()), form, history.blocks.size[block])
      }
    }
  }
  return {
    sources: sources.map(({lines, ...source}, index) => ({...source, bytes: bySource.get(index) ?? 0})),
    shown,
    lines: sources[shown].lines.map(({key, ...line}) => ({
      ...line,
      bytes: held.get(key) ?? 0,
      own: own.get(key) ?? 0,
      tensors: largestForms(tensors.get(key)),
    })),
    selected,
    unplaced: own.get(-1) ?? 0,
    is_complete,
  }
}
