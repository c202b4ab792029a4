// Draws a HeaderFrame.

const STATES = {paused: ["❚❚ paused", "faint"], live: ["● live", "live"], recorded: ["■ recorded", "faint"]}

const panel = {
  draw({state, waiting_for, totals, notices}) {
    set(parts.state, {text: items([tag("span", ...STATES[state])], "status")})
    const figures = items(totals.map(([name, bytes]) => figure(size(bytes), name)), "status")
    set(parts.totals, {text: waiting_for ? tag("span", `Waiting for a recording in ${waiting_for}`, "faint") : figures})
    set(parts.notices, {text: notices.map((notice) => tag("div", `⚠ ${notice}`, "banner")).join("")})
    set(parts.banner, {visible: notices.length > 0})
  },
}
