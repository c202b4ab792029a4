// Samples memory over time into columns, as `columns` does in gpuviz/analysis/blocks/timeline.py for replayed chunks.

// The level at `start`, each bin's highest level, and the last level before each empty bin, among rows `first` to `stop`.
function sampleLevels({time, allocated, reserved}, [first, stop], [start, end, bins]) {
  const level = (i, changes) => ({time: time[i], allocated: allocated[i], reserved: reserved[i], ...changes})
  const scale = bins / (end - start + 1)
  const binOf = (i) => Math.floor((time[i] - start) * scale)
  let i = clamp(after(time, start), first, stop)
  const [samples, last] = [i > first ? [level(i - 1, {time: start})] : [], Math.min(after(time, end), stop)]
  while (i < last) {
    const bin = binOf(i)
    let [top, most] = [i, 0]
    for (; i < last && binOf(i) === bin; i++) {
      if (allocated[i] > allocated[top]) top = i
      most = Math.max(most, reserved[i])
    }
    const idleFollows = i === last || binOf(i) > bin + 1
    if (!idleFollows || top !== i - 1 || most !== reserved[top]) samples.push(level(top, {reserved: most}))
    if (idleFollows) samples.push(level(i - 1))
  }
  return samples
}

function sampleChunk(history, chunk, pieces) {
  const [levels, until] = [history.chunks.trimmed[chunk] ? history.envelope : history.levels, history.endOfChunk(chunk)]
  const rows = [history.starts[chunk], until].map((time) => notBefore(levels.time, time))
  // A piece's bins do not line up with the columns. With twice as many, each column still holds a whole one.
  const finer = pieces.length > 1 ? 2 : 1
  return pieces
    .filter(([start]) => start < until)
    .flatMap(([start, end, bins]) => sampleLevels(levels, rows, [start, end, finer * bins]))
}

// The live bytes of each group at each of those times, by the group's number.
function liveByGroup(history, stackBy, times) {
  const [{born, freeing, size: sizes, owner, role}, changes] = [history.blocks, new Map()]
  const add = (group, from, until, bytes) => {
    const [first, end] = [notBefore(times, from), notBefore(times, until)]
    if (first >= end) return
    if (!changes.has(group)) changes.set(group, new Float64Array(times.length + 1))
    changes.get(group)[first] += bytes
    changes.get(group)[end] -= bytes
  }
  const {ofOwner} = history.groupings[stackBy]
  for (const block of history.held(times[0], times.at(-1))) {
    add(stackBy === "role" ? role[block] : ofOwner[owner[block]], born[block], freeing[block], sizes[block])
  }
  for (const [block, start, end, earlier] of stackBy === "role" ? history.earlierRoles : []) {
    const span = [Math.max(start, born[block]), Math.min(end, freeing[block])]
    add(role[block], ...span, -sizes[block])
    add(earlier, ...span, sizes[block])
  }
  return [...changes].map(([group, bytes]) => ({group, bytes: runningTotals(bytes)})).sort((a, b) => a.group - b.group)
}

// In each chunk's samples, only its largest groups are told apart.
function keepLargest(groups, samplesByChunk) {
  let first = 0
  for (const {length} of samplesByChunk) {
    const own = groups.map(({bytes}) => bytes.subarray(first, first + length))
    const ranked = own.map((bytes) => ({bytes, most: highest(bytes)})).sort((a, b) => b.most - a.most)
    for (const {bytes} of ranked.slice(GROUPS_PER_CHUNK)) bytes.fill(0)
    first += length
  }
}

// For each column, the state at the moment when its allocated bytes were highest, and the largest groups' part in it.
function sampleColumns(history, scale, stackBy, [start, end], count) {
  const pieces = scale.pieces(start, end, count)
  const samplesByChunk = indexes(history.chunkAt(start), after(history.starts, end)).map((chunk) =>
    sampleChunk(history, chunk, pieces),
  )
  const samples = samplesByChunk.flat()
  const [left, density] = [scale.position(start), count / (scale.position(end) - scale.position(start) + 1)]
  const columnOf = (time) => Math.floor((scale.position(time) - left) * density)
  const [chosen, reserved] = [[], new Float64Array(count)]
  for (let c = 0, next = 0; c < count; c++) {
    const first = next
    while (next < samples.length && columnOf(samples[next].time) <= c) next++
    const own = first < next ? indexes(first, next) : [first - 1]
    chosen[c] = own.reduce((top, i) => (samples[i].allocated > samples[top].allocated ? i : top))
    reserved[c] = highest(own.map((i) => samples[i]?.reserved))
  }
  const allocated = Float64Array.from(chosen, (i) => samples[i]?.allocated ?? 0)
  if (history.leftOut)
    history.envelope.time.forEach((time, i) => {
      if (time < start || time > end) return
      allocated[columnOf(time)] = Math.max(allocated[columnOf(time)], history.envelope.allocated[i])
    })

  const groups = samples.length
    ? liveByGroup(
        history,
        stackBy,
        samples.map(({time}) => time),
      )
    : []
  keepLargest(groups, samplesByChunk)
  // Sizes are squared so that a group with a brief, tall spike still gets a colour.
  const weighed = groups.map(({group, bytes}) => {
    const shown = Float64Array.from(chosen, (i) => bytes[i] ?? 0)
    return {group, bytes: shown, weight: total(shown.map((value) => value * value))}
  })
  const largest = weighed
    .filter(({weight}) => weight)
    .sort((a, b) => b.weight - a.weight)
    .slice(0, stackBy === "role" ? undefined : BANDS)
  return {time: chosen.map((i) => samples[i]?.time ?? null), allocated, reserved, groups: largest}
}
