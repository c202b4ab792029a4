// Draws a HeaderFrame.

const SILENT_MS = 10000
// For each state: its label, its style, and the moment that the totals are for.
const STATES = {
  waiting: ["○ waiting", "faint"],
  starting: ["○ starting", "running", "Now"],
  running: ["● running", "running", "Now"],
  finished: ["■ finished", "faint", "At the end"],
  imported: ["■ imported", "faint", "At the end"],
  failed: ["✖ failed", "failed", "At the end"],
  killed: ["✖ killed", "failed", "At the end"],
  disconnected: ["○ disconnected", "doubtful", "Last known"],
  unfinished: ["◐ unfinished", "doubtful", "Last known"],
}
const REMARKS = {
  disconnected: (when) =>
    `The job has written nothing since ${when}. It may be frozen or dead, or its file may be behind.`,
  unfinished: (when) => `This shows the job only up to ${when}. It went on after that.`,
}
const clock = (date) =>
  date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString()

function show({state, paused, written_at, waiting_for, totals, problems, notices}) {
  const [label, kind, moment] = STATES[state]
  set(parts.state, {text: items([tag("span", label, kind), paused && tag("span", "❚❚ paused", "faint")], "status")})
  const figures = totals.map(([name, bytes]) => figure(size(bytes), name))
  const sums = totals.length
    ? items([tag("span", `${paused ? "At the pause" : moment}:`, "faint"), ...figures], "status")
    : ""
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
