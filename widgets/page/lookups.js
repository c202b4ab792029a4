// Looks up what Python worked out at export, in gpuviz/views/hosts/page_panels.py. No figure is computed here.
// Each frame starts from the one that Python drew for the whole recording.

function stepsFrame({scale, cursor}, drawn) {
  return {...drawn, cursor: scale.seconds(cursor)}
}

function pinnedFrame({cursor, entry: {pinned}}, drawn) {
  const {since, until, figures} = rowOf(pinned, after(pinned.since, cursor) - 1)
  return {...drawn, ...figures, as_of: cursor < until ? null : since / 1e9}
}

const predictionOf = ({entry, focus}) => entry.predictions[focus.whatIf] ?? {key: null, x: [], reserved: []}

// The plot's height follows the part of the curve that is on the screen.
function predictionKey(scene) {
  const [{key, x, reserved}, [left, right]] = [predictionOf(scene), scene.span.map((time) => scene.scale.seconds(time))]
  if (!key?.change) return key
  return {...key, highest: highest(reserved.filter((_, i) => x[i] <= right && (x[i + 1] ?? x[i]) >= left))}
}

// The calls that Python drew in the lanes, each with its times in nanoseconds.
function drawnCalls({named}) {
  const [{data}, kinds] = [named("calls"), named("call-kinds").data.json.map((text) => JSON.parse(text))]
  return Array.from(data.kind, (kind, i) => {
    const figures = rowOf(data, i)
    const [issued, started, , ended] = runningTotals(
      [figures.issued, figures.queued, figures.waited, figures.moved].map((time) => Math.round(time * 1e9)),
    )
    return {kind: kinds[kind], figures, issued, started, ended}
  })
}

// The call on the screen that is nearest in time to a place in a lane.
function callAt({calls, span: [start, end]}, time, lane) {
  const away = ({started, ended}) => Math.max(started - time, time - ended, 0)
  return (
    calls
      .filter(({figures, issued, ended}) => figures.row === Math.round(lane) && issued <= end && ended >= start)
      .sort((a, b) => away(a) - away(b) || a.ended - b.ended)[0] ?? null
  )
}

function callNamed({calls}, {group, sequence, rank}) {
  return (
    calls.find(
      ({kind, figures}) =>
        kind.group === group && figures.rank === rank && figures.sequence === sequence && figures.collective >= 0,
    ) ?? null
  )
}

function collectivesFrame({scale, calls, focus: {call}}, drawn) {
  if (!call) return {...drawn, selected: null, outlines: []}
  const isMessage = call.figures.collective < 0
  const together = calls.filter(
    ({figures, issued}) =>
      figures.collective === call.figures.collective &&
      (!isMessage || (figures.rank === call.figures.rank && issued === call.issued)),
  )
  return {
    ...drawn,
    selected: {kind: call.kind, figures: call.figures},
    outlines: together.map(({figures: {row}, issued, ended}) => ({
      row,
      start: scale.seconds(issued),
      end: scale.seconds(ended),
    })),
  }
}
