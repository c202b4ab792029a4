// Draws a PinnedFrame.

function countersDetails({held, in_use, blocks, pin_calls, pin_time}, as_of) {
  const unknown = "This torch miscounts what is in use. Start recording before anything is pinned and gpuviz counts it."
  return (
    tag("h4", as_of === null ? "At the cursor" : `At ${as_of.toFixed(3)} s, the last moment kept before the cursor`) +
    facts([
      ["Held", size(held)],
      ["In use", size(in_use)],
      ["Cached", size(in_use === null ? null : held - in_use)],
      ["Blocks", whole(blocks)],
      ["Calls to pin", whole(pin_calls)],
      ["Time pinning", duration(pin_time)],
    ]) +
    (in_use === null ? hint(unknown) : "")
  )
}

function sitesDetails({sites, rounding}) {
  if (!sites.length) return ""
  const rows = sites.map(({place, bytes, blocks}) => [`${size(bytes)} in ${blocks}`, place])
  return tag("h4", "Live blocks") + facts([...rows, ["Lost to rounding", size(rounding)]])
}

const panel = {
  reasons: {
    nothing_pinned:
      "No host memory has been pinned. It appears here once a GPU job uses pin_memory=True in a DataLoader, " +
      "or calls .pin_memory() on a tensor.",
    pinned_unknown:
      "This file holds no data about pinned host memory, so whether any was pinned is unknown. " +
      "A gpuviz recording shows it.",
  },

  input: {plot: {key: timeKeys}},

  draw(frame) {
    const x = columnEdges(frame, frame.held.length)
    const [held, in_use] = [frame.held, frame.in_use].map((values) =>
      x.map((time, c) => (time <= frame.latest ? (values[c] ?? 0) : 0)),
    )
    set(parts.columns, {data: {x, next: x.map((time, c) => x[c + 1] ?? time), held, in_use}})
    set(parts.plot.y_range, {end: Math.max(highest(held) * 1.1, 1024)})
    set(parts.legend, {
      text: items([key(look.PINNED_IN_USE, "in use"), key(`${look.PINNED_HELD}4d`, "held, and cached for reuse")]),
    })
    set(parts.side, {text: countersDetails(frame.counters, frame.as_of) + sitesDetails(frame)})
  },
}
