// Draws a StepsFrame.

const PARTS = [
  ["loading", "in a DataLoader", 5],
  ["rest", "between steps, not loading", 1],
  ["forward", "forward", 0],
  ["backward", "backward", 4],
  ["optimizer", "optimizer", 2],
]
const CUT_ROOM = 1.12 // The plot is this much higher than its highest bar, for the labels of those that are cut.
const NOTABLE_LOADING = 0.1
const MOST_CUT_LABELS = 8

function stepRows({steps}) {
  return Array.from(steps.step, (_, i) => rowOf(steps, i))
}

// A step's parts, each with its name, colour and time. What cannot be divided is grey.
function partsOf(step) {
  const grey = (name, time) => ({name, time, colour: look.OWNERS[look.OTHER]})
  if (step.between < 0) return [grey("the whole step", step.length)]
  const times = {...step, rest: step.between - Math.max(step.loading, 0)}
  const known = PARTS.map(([part, name, slot]) => ({name, time: times[part], colour: look.OWNERS[slot]}))
  const inGraphs = step.forward < 0 ? [grey("in CUDA graphs", step.length - step.between)] : []
  return [...known, ...inGraphs].filter(({time}) => time > 0)
}

function barsOf(step, height) {
  const gap = (step.right - step.left) * 0.04
  const box = {left: step.left + gap, right: step.right - gap, step: step.step}
  // A bar that is too high is drawn smaller, so that all its parts still show.
  const scale = Math.min(height / step.length, 1)
  let top = 0
  return partsOf(step).map((part) => ({...box, ...part, bottom: top, top: (top += part.time * scale)}))
}

function stepDetails(title, step) {
  const row = (name, time) => [name, time > 0 && `${duration(time)}, ${whole((100 * time) / step.length)}%`]
  return (
    tag("h4", `${title}: ${duration(step.length)}`) +
    facts([
      ...(step.between < 0 ? [] : partsOf(step).map(({name, time}) => row(name, time))),
      row("in collectives", step.communication),
      row("… waiting for ranks", step.waiting),
      row("… not overlapped", step.exposed),
      row("includes GC", step.gc),
      ["peak", step.peak_allocated >= 0 && size(step.peak_allocated)],
    ])
  )
}

function blockingLine({place, file, line, blocked, waits, pageable}) {
  const calls = [waits >= 0.5 && counted(Math.round(waits), "wait"), pageable >= 1 && `${size(pageable)} pageable`]
  const where = file ? codeLink(file, line, escaped(place)) : escaped(place)
  const why = calls.some(Boolean)
    ? tag("span", ` (${calls.filter(Boolean).join(", ").replaceAll(" ", "\u00a0")})`, "faint")
    : ""
  return `<div>${where} blocks ${duration(blocked)} a step${why}</div>`
}

// A line that blocks the host costs time only if the GPU is idle, so the two are shown together.
function activityOf({busy, others, lines}) {
  if (busy === null && !lines.length) return ""
  const shared = others ? `Includes ${whole(others)} other process${others === 1 ? "" : "es"} on this GPU.` : ""
  return (
    tag("h4", busy === null ? "GPU utilisation is unknown" : `GPU busy: ${whole(100 * busy)}%`) +
    (shared && tag("div", shared, "faint")) +
    lines.map(blockingLine).join("")
  )
}

// One very long step, such as the first, is cut down so that the others can be read.
function usualHeight(steps) {
  const lengths = steps.map(({length}) => length).sort((a, b) => a - b)
  const median = lengths[lengths.length >> 1]
  const usual = lengths.filter((length) => length <= 5 * median)
  return highest(usual, 1e-6) * (usual.length < lengths.length ? 1.25 : 1)
}

function cutMarks(steps, height) {
  const cut = steps.filter(({length}) => length > height)
  const span = steps.at(-1)?.right - steps[0]?.left
  // A label needs a bar that is wide enough for it.
  const text = ({left, right, length}) => (right - left > span / MOST_CUT_LABELS / 2 ? `↑ ${duration(length)}` : "↑")
  return cut.map((step) => ({x: (step.left + step.right) / 2, y: height * 1.01, text: text(step)}))
}

function rankRows({ranks, rank: selected, rank_count}) {
  const longest = highest(
    ranks.map(({length}) => length),
    1e-6,
  )
  const box = ({colour, time, name}) =>
    `<i title="${escaped(`${duration(time)} ${name}`)}" style="background:${colour};width:${(100 * time) / longest}%"></i>`
  // Collectives overlap a step's parts at moments that are not known here, so they are figures and not marks.
  const figures = ({length, communication, waiting}) =>
    [length, communication, waiting].map((time) => tag("span", time > 0 ? duration(time) : "", "figure"))
  const rows = ranks.flatMap((step) => [
    tag(step.rank === selected ? "b" : "span", `rank ${step.rank}`),
    `<div class="bar">${partsOf(step).map(box).join("")}</div>`,
    ...figures(step),
  ])
  const some = ranks.length < rank_count ? `, for ${ranks.length} of ${whole(rank_count)} ranks` : ""
  const head = [
    tag("span", `Each rank's typical step${some}`, "caption faint"),
    ...["length", "in collectives", "waiting for ranks"].map((name) => tag("span", name, "figure faint")),
  ]
  return ranks.length ? `<div class="rank-steps">${[...head, ...rows].join("")}</div>` : ""
}

function legendOf(steps, hasMarks) {
  const colours = new Map(steps.flatMap(partsOf).map(({name, colour}) => [name, colour]))
  const names = new Set([...PARTS.map(([, name]) => name).filter((name) => colours.has(name)), ...colours.keys()])
  return items([
    ...[...names].map((name) => key(colours.get(name), name)),
    hasMarks && key(look.ALARM, "in collectives", "line"),
  ])
}

const panel = {
  reasons: {
    no_steps:
      "No step has ended. An optimizer's step() ends one, as does each call of a model that is not trained. In any other loop, call gpuviz.step().",
    not_in_file: "This file marks no optimizer steps, so whether any ran is unknown. A gpuviz recording shows them.",
    spilled: "These steps were measured with some tensors in host memory, which slowed them. Their times are left out.",
  },

  input: {plot: {key: timeKeys}},

  draw(frame) {
    const steps = stepRows(frame)
    const height = usualHeight(steps)
    const cuts = cutMarks(steps, height)
    const communicating = steps.filter(({communication}) => communication > 0)
    setRows(
      parts.bars,
      steps.flatMap((step) => barsOf(step, height)),
    )
    setRows(
      parts.marks,
      communicating.map((step) => ({...step, height: step.communication * Math.min(height / step.length, 1)})),
    )
    setRows(parts.cuts, cuts)
    set(parts.plot.y_range, {end: height * CUT_ROOM})
    set(parts.legend, {text: legendOf(steps, communicating.length > 0)})
    set(parts.ranks_legend, {text: legendOf(frame.ranks, false)})
    set(parts.ranks, {text: rankRows(frame)})
    const chosen = steps.find(({left, right}) => left <= frame.cursor && frame.cursor <= right)
    const hints = [
      cuts.length && "A bar marked ↑ is drawn shorter than it is.",
      frame.steps_in_a_bar > 1 && `Each bar is the longest of ${whole(frame.steps_in_a_bar)} steps.`,
      steps.some(({between}) => between < 0) &&
        (frame.on_gpu ? "The GPU has not timed the parts of the grey steps." : "Zoom in to split the grey steps."),
    ]
    const details = [
      frame.loading_share >= NOTABLE_LOADING
        ? tag("h4", `Steps in view: ${whole(100 * frame.loading_share)}% in a DataLoader`)
        : "",
      frame.late_ranks ? tag("p", `This rank is held up by ${frame.late_ranks}.`) : "",
      frame.activity ? activityOf(frame.activity) : "",
      chosen ? stepDetails(`Step ${whole(chosen.step)}`, chosen) : "",
      stepDetails("A typical step", frame.typical),
    ]
    set(parts.side, {text: [...details, ...hints.filter(Boolean).map(hint)].join("")})
  },
}
