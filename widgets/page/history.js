// One device's blocks and segments, as gpuviz/views/hosts/page_data.py packed them. Times are nanoseconds on the axis.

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

function unpack(bytes, place) {
  if (place.index) {
    const values = unpack(bytes, place.values)
    return unpack(bytes, place.index).map((index) => values[index])
  }
  const {at, count, width, least, running} = place
  const values = new Float64Array(count).fill(least)
  for (let plane = 0; plane < width; plane++) {
    const [start, scale] = [at + plane * count, 256 ** plane]
    for (let i = 0; i < count; i++) values[i] += bytes[start + i] * scale
  }
  if (running) for (let i = 1; i < count; i++) values[i] += values[i - 1]
  return values
}

const unpackTable = (bytes, places) => Object.fromEntries(Object.entries(places).map(([name, place]) => [name, unpack(bytes, place)]))
const [LIVE, PENDING, FREE] = [0, 1, 2]

class History {
  constructor(packed, bytes) {
    const table = (places) => unpackTable(bytes, places)
    Object.assign(this, packed, {blocks: table(packed.blocks), spans: table(packed.spans), envelope: table(packed.envelope)})
    const {microseconds, rest} = table(packed.times)
    this.times = Float64Array.from([...microseconds.map((time, i) => time * 1000 + rest[i]), Infinity])
    const {values, rows} = packed.owners
    this.owners = rows.map((row) => Object.fromEntries(Object.entries(row).map(([name, index]) => [name, values[index]])))
    // A block's times are stored as moments, which are indices into `times`.
    const {blocks} = this
    blocks.freeing = blocks.born.map((born, i) => born + blocks.lived[i])
    blocks.freed = blocks.freeing.map((freeing, i) => freeing + blocks.pended[i])
    this.allocated = new Float64Array(this.times.length)
    blocks.size.forEach((size, i) => {
      this.allocated[blocks.born[i]] += size
      this.allocated[blocks.freeing[i]] -= size
    })
    for (let i = 1; i < this.allocated.length; i++) this.allocated[i] += this.allocated[i - 1]
  }

  moment(time) {
    return after(this.times, time) - 1
  }

  // Each block's role, as it is judged in the chunk that holds this time.
  rolesAt(time) {
    const roles = this.blocks.role.slice()
    for (const [block, start, end, role] of this.earlierRoles) if (start <= time && time < end) roles[block] = role
    return roles
  }

  isTrimmedAt(time) {
    return this.trimmed.some(([start, end]) => start <= time && time < end)
  }

  // Each owner's bytes among those blocks, largest first.
  byOwner(blocks) {
    const totals = new Map()
    for (const block of blocks) {
      const number = this.blocks.owner[block]
      const {bytes, blocks: count} = totals.get(number) ?? {bytes: 0, blocks: 0}
      totals.set(number, {number, owner: this.owners[number], bytes: bytes + this.blocks.size[block], blocks: count + 1})
    }
    return [...totals.values()].sort((a, b) => b.bytes - a.bytes || a.number - b.number)
  }

  // Blocks that were held at some moment from `first` to `last`.
  held(first, last = first) {
    const {born, freed} = this.blocks
    const found = []
    for (let i = 0, end = after(born, last); i < end; i++) if (freed[i] > first) found.push(i)
    return found
  }

  live(time) {
    const moment = this.moment(time)
    return this.held(moment).filter((i) => this.blocks.freeing[i] > moment)
  }

  segmentsBetween(start, end = start) {
    const {spans} = this
    return [...spans.start.keys()].filter((i) => spans.start[i] <= end && spans.end[i] > start)
  }

  // Segments in address order, each tiled by its blocks and holes.
  layout(time) {
    const {blocks, spans} = this
    const moment = this.moment(time)
    const used = this.held(moment).sort((a, b) => blocks.address[a] - blocks.address[b])
    let next = 0
    return this.segmentsBetween(time).sort((a, b) => spans.address[a] - spans.address[b]).map((span) => {
      const [address, size] = [spans.address[span], spans.size[span]]
      const tiles = []
      let at = address
      const holeUntil = (end) => end > at && tiles.push({address: at, size: end - at, state: FREE})
      for (; next < used.length && blocks.address[used[next]] < address + size; next++) {
        const block = used[next]
        if (blocks.address[block] < address) continue
        holeUntil(blocks.address[block])
        tiles.push({address: blocks.address[block], size: blocks.size[block], state: blocks.freeing[block] > moment ? LIVE : PENDING, block})
        at = blocks.address[block] + blocks.size[block]
      }
      holeUntil(address + size)
      const {heading, pool} = this.origins[spans.origin[span]]
      return {address, size, tiles, heading, pool, registered: spans.registered[span]}
    })
  }

  // For each column, the moment at which allocated bytes were highest, those bytes, and the most that was reserved.
  columns(edges) {
    const [start, end, count] = [edges[0], edges.at(-1), edges.length - 1]
    const column = (time) => after(edges, time) - 1
    const moments = edges.slice(0, -1).map((time) => this.moment(time))
    const level = (moment) => this.allocated[moment] ?? 0
    for (let moment = this.moment(start) + 1; this.times[moment] < end; moment++) {
      const c = column(this.times[moment])
      if (level(moment) > level(moments[c])) moments[c] = moment
    }
    const [allocated, reserved] = [moments.map(level), new Float64Array(count)]
    const changes = this.segmentsBetween(start, end)
      .flatMap((i) => [[this.spans.start[i], this.spans.size[i]], [this.spans.end[i], -this.spans.size[i]]])
      .sort((a, b) => a[0] - b[0] || a[1] - b[1])
    for (let c = 0, next = 0, standing = 0; c < count; c++) {
      for (; next < changes.length && changes[next][0] <= edges[c]; next++) standing += changes[next][1]
      reserved[c] = standing
      for (; next < changes.length && column(changes[next][0]) <= c; next++) reserved[c] = Math.max(reserved[c], standing += changes[next][1])
    }
    // Where blocks were left out, the true totals were kept at a coarser grain.
    if (this.leftOut || this.trimmed.length) this.envelope.time.forEach((time, i) => {
      const c = column(time)
      if (c < 0 || c >= count) return
      allocated[c] = Math.max(allocated[c], this.envelope.allocated[i])
      reserved[c] = Math.max(reserved[c], this.envelope.reserved[i])
    })
    return {moments, allocated, reserved: this.onGpu ? reserved : allocated}
  }
}
