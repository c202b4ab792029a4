// Draws a CollectivesFrame: the legend and the side panel of each of the tab's three plots.

const SOURCES = {call: "a call to torch.distributed", replay: "a CUDA graph's replay", nccl: "a direct call to NCCL"}
const GRAPH_NOTICE =
  "Collectives inside CUDA graphs are drawn with the times of the whole graph, so they show no waiting and no " +
  "straggler. Record with `--nccl` to time each call."

// A command between backticks stays on one line.
const noticeOf = (text) =>
  `<div class="banner notice">${escaped(text).replace(/`([^`]*)`/g, '<code style="white-space:nowrap">$1</code>')}</div>`

function callDetails({kind, figures: call}) {
  const speed = (bytesPerSecond) => bytesPerSecond > 0 && `${short(bytesPerSecond / 1e9)} GB/s`
  const title = `${kind.operation} ${whole(call.sequence)} on rank ${call.rank}${call.finished ? "" : ", in flight"}`
  const awaited = call.awaited >= 0 ? `, for rank ${call.awaited}` : ""
  const members = kind.group_title.includes("(rank") ? "" : `, ${counted(kind.members, "rank")}`
  return (
    tag("h4", title) +
    facts([
      ["Group", kind.group_title.replace(/^the /, "") + members],
      ["Size", `${size(call.bytes)} ${kind.dtype ?? ""}`],
      ["Peer", kind.peer !== null && `rank ${kind.peer}`],
      ["Queued", call.queued && duration(call.queued)],
      ["Waiting", !kind.spans_a_graph && duration(call.waited) + awaited],
      ["Transferring", !kind.spans_a_graph && (call.finished || call.moved) && duration(call.moved)],
      ["Whole graph", kind.spans_a_graph && duration(call.waited + call.moved)],
      ["Algorithm bandwidth", speed(call.algorithm)],
      ["Bus bandwidth", speed(call.bus)],
      ["Arrival skew", call.last_rank >= 0 && `${duration(call.skew)}, rank ${call.last_rank} last`],
      ["Absent", kind.absent],
      ["Error", kind.error],
      ["Source", SOURCES[kind.source]],
      ["Times", kind.estimated && "estimated"],
    ]) +
    stackDetails(kind.owner, "Called at")
  )
}

function overview({why_none, calls, group_count, groups, lanes_shown, lanes, complete}) {
  if (why_none) return hint(panel.reasons[why_none])
  const hints = [
    "Click a collective to see it on every rank, with its size, bandwidth, skew and stack.",
    lanes_shown < lanes &&
      `Showing ${lanes_shown} of ${whole(lanes)} lanes: those in a finding first, then the selected rank's neighbours.`,
    !complete && "Only the latest collectives are drawn; zoom in to see earlier ones.",
  ]
  return (
    tag("h4", `${counted(calls, "call")} in ${counted(group_count, "group")}`) +
    facts(groups) +
    hints.filter(Boolean).map(hint).join("")
  )
}

// Each of these returns a plot's legend and its side panel.

function lanesPane(frame) {
  const keys = ["queued", "waiting", "transferring", "failed"].map((state, i) => key(look.LANE_STATES[i], state))
  const legend = items([
    ...keys,
    frame.has_graphs && key(look.LANE_STATES[4], "CUDA graph"),
    key(look.LANE_MARKS[0], "to blame", "", "A finding names this rank: it was late, absent, or made the wrong call"),
    key(look.LANE_MARKS[2], "held up", "", "This rank is absent only because it waits for another rank"),
    key(look.PENDING, "GC", "", "Python's garbage collector"),
  ])
  return [legend, frame.selected ? callDetails(frame.selected) : overview(frame)]
}

function latenessPane({lateness, has_graphs}) {
  if (!lateness && has_graphs) return ["", hint("Lateness inside CUDA graphs is unknown.")]
  if (!lateness) return ["", hint("Lateness needs two ranks' recordings of the same collectives.")]
  const {unit, first, last, is_zoomed} = lateness
  const hints = [
    is_zoomed && `These totals cover only the ${unit}s in the zoom.`,
    "A cell shows how long a rank's own delay kept the others waiting. Click a cell to select that rank.",
  ]
  set(parts.latenessAxis, {axis_label: unit})
  const totals = facts(lateness.totals.map(([rank, late]) => [`rank ${rank}`, duration(late)]))
  return [
    items([key(look.LATE, `${duration(lateness.highest)} late in one ${unit}`)]),
    tag("h4", `Time late in ${unit}s ${whole(first)} to ${whole(last)}`) +
      totals +
      hints.filter(Boolean).map(hint).join(""),
  ]
}

function memoryPane({memory}) {
  if (!memory) return ["", hint("No rank has recorded any memory.")]
  const title = memory.ranks > memory.peaks.length ? "Peak allocated, highest and lowest" : "Peak allocated"
  const peaks = facts(memory.peaks.map(([rank, peak]) => [`rank ${rank}`, size(peak)]))
  return [items([key(look.RANK_MEMORY, `allocated, up to ${size(memory.highest)}`)]), tag("h4", title) + peaks]
}

const [DARK, LIGHT] = ["#1f2328", "#ffffff"]
const STATE_INKS = [null, DARK, LIGHT, LIGHT, DARK] // A queued call is too thin for a label.
const MARK_INKS = [LIGHT, LIGHT, DARK, DARK, LIGHT]
const NARROWEST_LABEL_PX = 40
const LETTER_PX = 5.6

// What a span may be labelled with, longest first.
function spanTexts({state, call: index}) {
  const call = rowOf(parts.calls.data, index)
  if (call.kind === undefined) return []
  const {operation, peer, spans_a_graph} = JSON.parse(parts.kinds.data.json[call.kind] ?? "{}")
  if (spans_a_graph) return ["CUDA graph replay", "graph"]
  const sized = call.bytes ? `${operation} ${size(call.bytes)}` : operation
  if (peer !== null) return [`${sized} ${operation === "send" ? "to" : "from"} rank ${peer}`, sized, operation]
  if (state !== 1 || call.awaited < 0) return [sized, operation]
  return [`${sized} · waits for rank ${call.awaited}`, `${sized} → rank ${call.awaited}`, sized, operation]
}

// Each mark, and the widest part of each call, gets the longest label that fits in what the zoom shows of it.
function drawLabels(plot) {
  const {start, end} = plot.x_range
  const pixels = (plot.inner_width || 600) / (end - start)
  const wide = ({data}) =>
    Array.from(data.left, (left, i) => ({i, left: Math.max(left, start), right: Math.min(data.right[i], end)}))
      .filter(({left, right}) => (right - left) * pixels >= NARROWEST_LABEL_PX)
      .map(({i, left, right}) => ({...rowOf(data, i), left, right}))
  const marks = wide(parts.marks).reverse()
  const spans = wide(parts.spans).filter(({call, state}) => call >= 0 && STATE_INKS[state])
  const [labels, taken, calls] = [[], [], new Set()]
  for (const box of [...marks, ...spans.sort((a, b) => b.right - b.left - (a.right - a.left))]) {
    const [middle, isMark] = [Math.round((box.top + box.bottom) / 2), "text" in box]
    const isCovered = taken[middle]?.some(({left, right}) => left < box.right && box.left < right)
    if (isCovered || calls.has(box.call)) continue
    ;(taken[middle] ??= []).push(box)
    const texts = isMark ? [box.text, box.text.split(" · ").at(-1)] : spanTexts(box)
    const label = texts.find((text) => text && text.length * LETTER_PX + 6 <= (box.right - box.left) * pixels)
    if (!label) continue
    if (!isMark) calls.add(box.call)
    const colour = isMark ? MARK_INKS[box.kind] : STATE_INKS[box.state]
    labels.push({left: box.left, middle, label: printable(label), colour})
  }
  setRows(parts.labels, labels)
}

// The zoom changes in the browser alone, so the labels follow it from here.
function keepLabelled(plot) {
  const soon = () =>
    (plot.gpuvizLabelling ||= requestAnimationFrame(() => {
      plot.gpuvizLabelling = 0
      drawLabels(plot)
    }))
  if (plot.gpuvizLabelling === undefined)
    for (const each of [plot.x_range, plot.properties.inner_width, parts.spans, parts.marks]) each.change.connect(soon)
  soon()
}

// Up and Down select the call at the cursor in another lane.
function laneKeys({lanes_shown}, {key}, plot) {
  const step = {ArrowUp: -1, ArrowDown: 1}[key]
  if (!step && key !== "Escape") return false
  plot.gpuvizLane = step ? Math.min(Math.max((plot.gpuvizLane ?? -1) + step, 0), lanes_shown - 1) : -1
  act({x: cursorOf(plot), y: plot.gpuvizLane})
  return true
}

const panel = {
  reasons: {
    no_collectives:
      "No collective has run. They appear here once the job uses torch.distributed, in this process or in its " +
      "workers. For a script: torchrun --nproc-per-node 8 -m gpuviz run -o run/ train.py",
    none_seen: "No collective was seen, but some may have run, or hung.",
    none_ran: "No collective ran while this job was recorded.",
    snapshot: "A snapshot holds no collectives. A gpuviz recording, a Flight Recorder dump or a profiler trace does.",
    not_in_file: "This file holds no collectives, so whether any ran is unknown. A gpuviz recording shows them.",
    unseen:
      "Collectives were not recorded, so some may have run, or hung. They need the native tracker and its collective " +
      "hooks, with no collective_kernels in GPUVIZ_OFF. Run gpuviz doctor to see which was missing.",
  },

  input: {
    lanes: {key: (frame, event, plot) => laneKeys(frame, event, plot) || timeKeys(frame, event, plot)},
    memory: {key: timeKeys},
  },

  draw(frame) {
    setRows(
      parts.outlines,
      frame.outlines.map(({row, start, end}) => ({left: start, right: end, top: row - 0.45, bottom: row + 0.45})),
    )
    const notices = [...frame.unseen, ...(frame.has_graphs ? [GRAPH_NOTICE] : [])]
    const text = notices.map(noticeOf).join("")
    set(parts.notices, {text, visible: notices.length > 0})
    keepLabelled(parts.lanes)
    for (const [i, pane] of [lanesPane, latenessPane, memoryPane].entries()) {
      const [legend, side] = pane(frame)
      set(parts.legends[i], {text: legend})
      set(parts.sides[i], {text: side})
    }
  },

  // A click on Lateness or Memory selects the rank that gave the cell its colour.
  tap(frame, point) {
    const grid = rowOf((point.origin === parts.memory ? parts.memoryCells : parts.latenessCells).data, 0)
    if (!grid.image || point.y < grid.y || point.y >= grid.y + grid.height) return
    const {column, index} = cellAt(grid, point)
    act({rank: grid.leaders[index], cursor: grid.moments[column], device: grid.devices[index]})
  },
}
