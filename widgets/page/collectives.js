// Selecting a collective, as views/lanes.py and views/collectives.py do it. The lanes themselves were drawn at export.

function allCalls({named}) {
  const {data} = named("calls")
  return Array.from(data.name, (_, i) => {
    const call = Object.fromEntries(Object.entries(data).map(([name, column]) => [name, column[i]]))
    const [title, place, error] = named("call-names").data.name[call.name].split("\n")
    const started = call.issued + call.queued
    return {...call, title, place, error, started, ended: started + call.waited + call.moved, group: named("call-names").data.group[call.name]}
  })
}

function callAt(page, {x, y}) {
  const away = ({started, ended}) => Math.max(started - x, x - ended, 0)
  return allCalls(page).filter(({row}) => row === Math.round(y)).sort((a, b) => away(a) - away(b) || a.ended - b.ended)[0]
}

function selectCall(page, call) {
  const {named} = page
  page.callsOverview ??= named("call-details").text
  const meeting = !call ? [] : call.meeting < 0 ? [call] : allCalls(page).filter((other) => other.meeting === call.meeting)
  setRows(named("highlight"), meeting.map(({issued, ended, row}) => ({left: issued, right: ended, top: row - 0.45, bottom: row + 0.45})))
  if (!call) return named("call-details").text = page.callsOverview
  meeting.sort((a, b) => a.started - b.started)
  const speed = (bytesPerSecond) => bytesPerSecond > 0 && `${+(bytesPerSecond / 1e9).toPrecision(3)} GB/s`
  named("call-details").text = tag("h4", `${call.title}, number ${call.sequence}, on rank ${call.rank}`) + facts([
    ["Size", size(call.bytes)], ["Queued", call.queued && duration(call.queued)], ["Waiting", duration(call.waited)],
    ["Transferring", duration(call.moved)], ["Algorithm bandwidth", speed(call.algorithm)], ["Bus bandwidth", speed(call.bus)],
    ["Arrival skew", meeting.length > 1 && `${duration(meeting.at(-1).started - meeting[0].started)}, rank ${meeting.at(-1).rank} last`],
    ["Error", call.error],
  ]) + named("call-names").data.stack[call.name]
}
