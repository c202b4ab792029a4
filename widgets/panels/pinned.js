// Draws a PinnedFrame, which is the Host tab.

const LIMIT_SHOWN_FROM = 0.5 // A limit far above the curves would flatten them.
const LEAST_SHARED = 2 ** 20
const GAPS = {
  older_or_copying:
    "was pinned before the recording began, or is freed and waits for a non_blocking copy to finish on the GPU.",
  unrecorded: "has no line, because this recording holds only the totals of pinned memory.",
  trimmed: "has no line, because the blocks of this moment were trimmed to keep within max_disk.",
}

function hostDetails({resident, processes, total, shared, shared_limit, free, limit, is_cgroup}) {
  const children = processes === 1 ? "1 child" : `${whole(processes)} children`
  return facts([
    ["Resident", size(resident)],
    [children, processes && (total === null ? "not measured yet" : `${size(total - resident)} more`)],
    ["/dev/shm", shared !== null && `${size(shared)} of ${size(shared_limit)}`],
    ["Free", size(free)],
    [is_cgroup ? "Cgroup limit" : "Machine", size(limit)],
  ])
}

function countersDetails({held, in_use, blocks, pin_calls, pin_time}) {
  const unknown = "This torch miscounts what is in use. Start recording before anything is pinned and gpuviz counts it."
  return (
    tag("h4", "Pinned") +
    facts([
      ["Held", `${size(held)} in ${counted(blocks, "block")}`],
      ["In use", size(in_use)],
      ["Cached", size(in_use === null ? null : held - in_use)],
      ["Time pinning", `${duration(pin_time)} in ${counted(pin_calls, "call")}`],
    ]) +
    (in_use === null ? hint(unknown) : "")
  )
}

function sitesDetails({sites, rounding, gap, gap_cause}) {
  const rows = sites.map(({place, bytes, blocks}) => [`${size(bytes)} in ${counted(blocks, "block")}`, place])
  return (
    (sites.length ? tag("h4", "Live pinned blocks") + facts([...rows, ["Lost to rounding", size(rounding)]]) : "") +
    (gap ? hint(`${size(gap)} of the memory in use ${GAPS[gap_cause]}`) : "")
  )
}

function details({host, counters, as_of, ...blocks}) {
  return (
    tag("h4", as_of === null ? "At the cursor" : `At ${as_of.toFixed(3)} s, the last moment kept before the cursor`) +
    (host ? hostDetails(host) : hint("This file has no samples of resident or shared memory.")) +
    (counters ? countersDetails(counters) + sitesDetails(blocks) : hint("No host memory has been pinned."))
  )
}

const panel = {
  reasons: {
    nothing_pinned:
      "No host memory has been pinned, and this recording has no samples of resident or shared memory. Pinned memory " +
      "appears here once a GPU job uses pin_memory=True in a DataLoader, or calls .pin_memory() on a tensor.",
    pinned_unknown:
      "This file holds no data about resident, shared or pinned host memory. A gpuviz recording shows it.",
  },

  input: {plot: {key: timeKeys}},

  draw(frame) {
    const x = columnEdges(frame, frame.held.length)
    const curve = (name, later) =>
      x.map((time, c) => (time <= frame.latest ? (frame[name][c] ?? frame[name][c - 1]) : later))
    const [held, in_use, resident, total, used] = ["held", "in_use", "resident", "total", "shared"].map((name) =>
      curve(name, 0),
    )
    const top = x.map((_, c) => Math.max(held[c], total[c], used[c]))
    const [most, hasShared, reach] = [highest(top), highest(used) >= LEAST_SHARED, curve("limit", NaN)]
    const hasLimit = reach.some((bytes) => bytes > 0 && most >= LIMIT_SHOWN_FROM * bytes)
    const limit = reach.map((bytes) => (hasLimit && most >= LIMIT_SHOWN_FROM * bytes ? bytes : NaN))
    const shared = used.map((bytes, c) => (hasShared && x[c] <= frame.latest ? bytes : NaN))
    const next = x.map((time, c) => x[c + 1] ?? time)
    set(parts.columns, {data: {x, next, top, limit, held, in_use, resident, total, shared}})
    set(parts.plot.y_range, {end: Math.max(highest(limit, most) * 1.1, 1024)})
    set(parts.legend, {
      text: items([
        frame.host && key(`${look.HOST_RESIDENT}59`, "resident"),
        total.some((bytes, c) => bytes > resident[c]) && key(`${look.HOST_CHILDREN}8c`, "child processes"),
        hasShared && key(look.HOST_SHARED, "/dev/shm"),
        frame.counters && key(look.PINNED_IN_USE, "pinned, in use"),
        frame.counters && key(`${look.PINNED_HELD}99`, "pinned, cached"),
        hasLimit && key(look.ALARM, "out of memory at"),
      ]),
    })
    set(parts.side, {text: details(frame)})
  },
}
