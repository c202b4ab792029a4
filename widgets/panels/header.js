// Draws a HeaderFrame.

const SILENT_MS = 10000
// For each state: its label, its style, and the moment that the totals are for.
const STATES = {
  waiting: ["○ waiting", "faint"],
  starting: ["○ starting", "running", "now"],
  running: ["● running", "running", "now"],
  finished: ["■ finished", "faint", "at the end"],
  imported: ["■ imported", "faint", "at the end"],
  failed: ["✖ failed", "failed", "at the end"],
  killed: ["✖ killed", "failed", "at the end"],
  disconnected: ["○ disconnected", "doubtful", "when last seen"],
  unfinished: ["◐ unfinished", "doubtful", "when last seen"],
}
const REMARKS = {
  disconnected: (when) =>
    `The job has written nothing since ${when}. It may be frozen or dead, or its file may be behind.`,
  unfinished: (when) => `This shows the job only up to ${when}. The job continued after that.`,
}
const clock = (date) =>
  date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString()

function capacityInWords({bytes, of_process, is_inferred, total}) {
  const gpu = total ? ` The GPU has ${size(total)} in all.` : ""
  if (is_inferred) return `The capacity of about ${size(bytes)} is inferred from the out-of-memory error.${gpu}`
  if (of_process) return `This process is limited to ${size(bytes)}.${gpu}`
  return `PyTorch's capacity is ${size(bytes)}, after CUDA's context and other processes.${gpu}`
}

// The solid part is allocated, the pale part is reserved, and the tick is the peak.
function gauge({allocated, reserved, peak}, {bytes}) {
  const part = (kind, value) => `<i class="${kind}" style="width:${Math.min((100 * value) / bytes, 100)}%"></i>`
  return `<span class="gauge">${part("reserved", reserved)}${part("allocated", allocated)}${part("peak", peak)}</span>`
}

function fullness(totals, capacity, moment) {
  const {allocated, peak, reserved, peak_reserved} = totals
  const onGpu = reserved !== undefined
  const [inUse, most] = distinctSizes(allocated, capacity?.bytes ?? allocated)
  const now = [
    `${tag("b", inUse)} ${tag("span", `allocated ${moment}`, "faint")}`,
    capacity && tag("span", `, of ${capacity.is_inferred ? "about " : ""}`, "faint") + tag("b", most),
    onGpu && tag("span", ` (${size(reserved)} reserved)`, "faint advice"),
  ]
  const [held, mostHeld] = onGpu ? distinctSizes(reserved, peak_reserved) : []
  const notes = [
    onGpu && `${held} is reserved ${moment}. Peak reserved is ${mostHeld}.`,
    capacity && capacityInWords(capacity),
  ]
  const figures = [
    capacity && gauge(totals, capacity),
    `<span>${now.filter(Boolean).join("")}</span>`,
    figure(size(peak), "peak"),
  ]
  return `<div title="${notes.filter(Boolean).join(" ")}">${items(figures, "status")}</div>`
}

function show({state, paused, written_at, waiting_for, name, totals, capacity, problems, notices}) {
  const [label, kind, moment] = STATES[state]
  const file = !waiting_for && `<span class="file" title="${escaped(name)}">${escaped(name)}</span>`
  set(parts.state, {
    text: items([tag("span", label, kind), paused && tag("span", "❚❚ paused", "faint"), file], "status"),
  })
  const sums = totals.length ? fullness(Object.fromEntries(totals), capacity, paused ? "at the pause" : moment) : ""
  set(parts.totals, {text: waiting_for ? tag("span", `There is no recording in ${waiting_for} yet.`, "faint") : sums})
  const remarks = written_at ? [REMARKS[state](clock(new Date(written_at * 1000))), ...notices] : notices
  const lines = [
    ...problems.map((text) => tag("div", `⚠ ${text}`, "banner")),
    ...remarks.map((text) => tag("div", text, "banner notice")),
  ]
  set(parts.notices, {text: lines.join("")})
  set(parts.banner, {visible: lines.length > 0})
}

// A kernel or a server that has died cannot say so. While a job runs, its pulse must keep coming.
// With -1, view.js says that it will not, and gives the reason itself.
function draw(frame) {
  const heardAt = new Date()
  const notice = `Nothing has come from Python since ${clock(heardAt)}. It may have been restarted, or the connection lost.`
  const giveUp = () => show({...frame, state: "disconnected", notices: [notice, ...frame.notices]})
  clearTimeout(parts.pulse.gpuvizTimer)
  if (!["starting", "running"].includes(frame.state)) return show(frame)
  if (parts.pulse.data.beat[0] < 0) return show({...frame, state: "disconnected"})
  parts.pulse.gpuvizTimer = setTimeout(giveUp, SILENT_MS)
  show(frame)
}

const panel = {draw, changed: draw}
