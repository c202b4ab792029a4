// Selects a collective. Python drew the lanes and worked out every call's figures at export, so they are only looked up.

function allCalls({named}) {
  const [{data}, kinds] = [named("calls"), named("call-kinds").data.json.map((text) => JSON.parse(text))]
  return Array.from(data.kind, (kind, i) => {
    const figures = Object.fromEntries(Object.entries(data).map(([name, column]) => [name, column[i]]))
    const started = figures.issued + figures.queued
    return {kind: kinds[kind], figures, started, ended: started + figures.waited + figures.moved}
  })
}

// The call in the clicked lane that is nearest in time.
function callAt(page, {x, y}) {
  const seconds = page.time(x) / 1e9
  const away = ({started, ended}) => Math.max(started - seconds, seconds - ended, 0)
  return allCalls(page).filter(({figures}) => figures.row === Math.round(y)).sort((a, b) => away(a) - away(b) || a.ended - b.ended)[0]
}

function callOfFinding(page, {group, sequence, rank}) {
  const calls = allCalls(page).filter(({kind, figures}) => kind.group === group && figures.sequence === sequence)
  return calls.find(({figures}) => figures.rank === rank) ?? calls[0]
}

function collectivesFrame(page) {
  const [frame, {call}] = [readFrame(page.named("collectives-frame")), page]
  if (frame.empty) return frame
  const together = !call ? [] : call.figures.collective < 0 ? [call]
    : allCalls(page).filter(({figures}) => figures.collective === call.figures.collective)
  return {
    ...frame,
    selected: call ? {kind: call.kind, figures: call.figures} : null,
    outlines: together.map(({figures: {row, issued}, ended}) => ({row, start: page.position(issued * 1e9), end: page.position(ended * 1e9)})),
  }
}
