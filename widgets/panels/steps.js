// Draws a StepsFrame.

const PARTS = [
  ["between", "between steps", 1],
  ["forward", "forward", 0],
  ["backward", "backward", 4],
  ["optimizer", "optimizer", 2],
]

function stepRows({steps}) {
  return Array.from(steps.step, (_, i) => rowOf(steps, i))
}

// A step whose parts are unknown is one grey bar.
function barsOf(step) {
  const gap = (step.right - step.left) * 0.04
  const box = {left: step.left + gap, right: step.right - gap, step: step.step}
  if (step.between < 0) return [{...box, bottom: 0, top: step.length, colour: look.OWNERS[look.OTHER], name: "in all"}]
  let top = 0
  return PARTS.map(([part, name, slot]) => ({
    ...box,
    name,
    colour: look.OWNERS[slot],
    bottom: top,
    top: (top += step[part]),
  }))
}

function stepDetails(title, step) {
  const row = (name, time) => [name, time > 0 && `${duration(time)}, ${whole((100 * time) / step.length)}%`]
  return (
    tag("h4", `${title}: ${duration(step.length)}`) +
    facts([
      ...PARTS.map(([part, name]) => row(name, step[part])),
      row("in collectives", step.communication),
      row("… waiting for ranks", step.waiting),
      row("… not hidden", step.exposed),
      row("collecting garbage", step.gc),
      ["peak", step.peak_allocated >= 0 && size(step.peak_allocated)],
    ])
  )
}

// One very long step, such as the first, is cut off so that the others can be read.
function usualHeight(steps) {
  const lengths = steps.map(({length}) => length).sort((a, b) => a - b)
  return (
    1.1 *
    highest(
      lengths.filter((length) => length <= 5 * lengths[lengths.length >> 1]),
      1e-6,
    )
  )
}

const panel = {
  reasons: {
    no_steps: "No step has ended. An optimizer's step() ends one. In a loop with no optimizer, call gpuviz.step().",
    not_in_file: "This file marks no optimizer steps, so whether any ran is unknown. A gpuviz recording shows them.",
    spilled: "These steps were measured with some tensors in host memory, which slowed them. Their times are left out.",
  },

  input: {plot: {key: timeKeys}},

  draw(frame) {
    const steps = stepRows(frame)
    const [split, unsplit] = [steps.some(({between}) => between >= 0), steps.some(({between}) => between < 0)]
    const communicating = steps.filter(({communication}) => communication > 0)
    setRows(parts.bars, steps.flatMap(barsOf))
    setRows(
      parts.marks,
      communicating.map((step) => ({...step, height: step.communication})),
    )
    set(parts.plot.y_range, {end: usualHeight(steps)})
    set(parts.legend, {
      text: items([
        ...(split ? PARTS.map(([, name, slot]) => key(look.OWNERS[slot], name)) : []),
        unsplit && key(look.OWNERS[look.OTHER], "the whole step"),
        communicating.length && key(look.ALARM, "in collectives", "line"),
      ]),
    })
    const chosen = steps.find(({left, right}) => left <= frame.cursor && frame.cursor <= right)
    const hints = [
      frame.steps_in_a_bar > 1 && `Each bar is the longest of ${whole(frame.steps_in_a_bar)} steps.`,
      unsplit &&
        (frame.on_gpu ? "The GPU has not timed the parts of the grey steps." : "Zoom in to split the grey steps."),
    ]
    const details = [
      chosen ? stepDetails(`Step ${whole(chosen.step)}`, chosen) : "",
      stepDetails("A typical step", frame.typical),
    ]
    set(parts.side, {text: [...details, ...hints.filter(Boolean).map(hint)].join("")})
  },
}
