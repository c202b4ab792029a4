// One device's blocks and segments, from gpuviz/views/hosts/page_data.py. Times are nanoseconds from the axis's zero.
// A block is an index into the columns of `blocks`, which are oldest first. One that is older than the recording was
// born at -Infinity.

// The first index whose value exceeds `limit`.
function after(sorted, limit) {
  let [low, high] = [0, sorted.length]
  while (low < high) {
    const middle = (low + high) >> 1
    if (sorted[middle] <= limit) low = middle + 1
    else high = middle
  }
  return low
}

// The first index whose value is at least `time`. Times are whole numbers.
const notBefore = (sorted, time) => after(sorted, time - 1)
const ascending = (a, b) => (a < b ? -1 : +(a > b))
const clamp = (value, low, high) => Math.min(Math.max(value, low), high)
const distinct = (values) => [...new Set(values)].sort(ascending)
const indexes = (first, end) => Array.from({length: end - first}, (_, i) => first + i)
const pick = (column, rows) => Float64Array.from(rows, (row) => column[row])

function runningTotals(values) {
  let sum = 0
  return values.map((value) => (sum += value))
}

// The value under `key`, which starts as `initial`.
const entryOf = (map, key, initial) => map.get(key) ?? map.set(key, initial).get(key)

class History {
  constructor(data) {
    const {gaps, addressGaps, blocks, kinds, spans, chunks, owners} = data
    Object.assign(this, data)
    const times = [-Infinity, ...runningTotals(gaps), Infinity]
    const born = runningTotals(blocks.sinceLast)
    const freeing = born.map((moment, i) => moment + blocks.lived[i])
    this.blocks = {
      ...Object.fromEntries(Object.entries(kinds).map(([name, column]) => [name, pick(column, blocks.kind)])),
      address: pick(runningTotals(addressGaps), blocks.address),
      born: pick(times, born),
      freeing: pick(times, freeing),
      freed: pick(
        times,
        freeing.map((moment, i) => moment + blocks.pended[i]),
      ),
    }
    this.spans = {...spans, start: pick(times, spans.start), end: pick(times, spans.end)}
    this.starts = pick(times, chunks.start)
    const described = (row) =>
      Object.fromEntries(Object.entries(row).map(([name, index]) => [name, owners.values[index]]))
    this.owners = Object.fromEntries(Object.entries(owners.rows).map(([number, row]) => [number, described(row)]))

    // The totals after each moment that changed them, and at the start of each chunk.
    const [allocated, reserved] = [new Float64Array(times.length), new Float64Array(times.length)]
    const changed = new Uint8Array(times.length)
    const hold = (changes, from, until, bytes) => {
      for (const [moment, change] of [
        [Math.max(from, chunks.start[0]), bytes],
        [until, -bytes],
      ]) {
        changes[moment] += change
        changed[moment] = 1
      }
    }
    this.blocks.size.forEach((bytes, i) => hold(allocated, born[i], freeing[i], bytes))
    spans.size.forEach((bytes, i) => hold(reserved, spans.start[i], spans.end[i], bytes))
    for (const moment of chunks.start) changed[moment] = 1
    const moments = indexes(1, times.length - 1).filter((moment) => changed[moment])
    const totals = (changes) => pick(runningTotals(changes), moments)
    this.levels = {
      time: pick(times, moments),
      allocated: totals(allocated),
      reserved: totals(this.onGpu ? reserved : allocated),
    }
  }

  chunkAt(time) {
    return Math.max(after(this.starts, time) - 1, 0)
  }

  endOfChunk(chunk) {
    return this.starts[chunk + 1] ?? Infinity
  }

  isTrimmedAt(time) {
    return this.chunks.trimmed[this.chunkAt(time)]
  }

  // A block's fields. Python reads only the chunk that holds `time`, so a free in a later one is not known.
  block(index, time) {
    const [block, end] = [rowOf(this.blocks, index), this.endOfChunk(this.chunkAt(time))]
    const known = (freed) => (freed < end ? freed : Infinity)
    return {...block, index, freeing: known(block.freeing), freed: known(block.freed)}
  }

  // The role of each of those blocks, as it is judged in the chunk in which the newest of them was allocated.
  roles(blocks) {
    const newest = highest(
      blocks.map((block) => this.blocks.born[block] ?? -Infinity),
      this.starts[0],
    )
    const earlier = new Map(
      this.earlierRoles
        .filter(([, start, end]) => start <= newest && newest < end)
        .map(([block, , , role]) => [block, role]),
    )
    return blocks.map((block) => earlier.get(block) ?? this.blocks.role[block])
  }

  // The blocks that were live or pending at some time from `start` to `end`.
  held(start, end = start) {
    const {born, freed} = this.blocks
    const found = []
    for (let i = 0, count = after(born, end); i < count; i++) if (freed[i] > start) found.push(i)
    return found
  }

  live(time) {
    return this.held(time).filter((block) => this.blocks.freeing[block] > time)
  }

  // In address order.
  segmentsBetween(start, end = start) {
    const {spans} = this
    return indexes(0, spans.start.length)
      .filter((i) => spans.start[i] <= end && spans.end[i] > start)
      .map((i) => rowOf(spans, i))
      .sort((a, b) => a.address - b.address)
  }

  // The segments, and the tiles that cover them in address order. A tile is a hole, or else has a `block`.
  layout(cursor) {
    const {address, size: sizes, freeing} = this.blocks
    const time = Math.max(cursor, this.starts[0])
    const [segments, tiles] = [this.segmentsBetween(time), []]
    const used = this.held(time).sort((a, b) => address[a] - address[b])
    let next = 0
    segments.forEach(({address: base, size: length}, segment) => {
      let at = base
      const add = (bytes, state, block) => {
        tiles.push({segment, address: at, offset: at - base, size: bytes, state, block})
        at += bytes
      }
      for (; next < used.length && address[used[next]] < base + length; next++) {
        const block = used[next]
        if (address[block] < at) continue
        if (address[block] > at) add(address[block] - at, STATE.free)
        add(sizes[block], freeing[block] > time ? STATE.live : STATE.pending_free, block)
      }
      if (at < base + length) add(base + length - at, STATE.free)
    })
    return {segments, tiles}
  }
}
