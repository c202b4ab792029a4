// The tooltips of the Collectives tab.

// The value under the pointer in a picture with a row for each rank, and whose it is.
function hoveredCell(picture, pointer) {
  const {row, index} = cellAt(picture, pointer)
  const [first, last] = [ranks.data.first[row], ranks.data.last[row]]
  const among = first === last ? "" : ` (the highest of ranks ${first} to ${last})`
  return [`rank ${picture.leaders[index]}${among}`, picture.image[index]]
}

const tooltips = {
  call(row) {
    if (row.call < 0) return "Many collectives\nZoom in to tell them apart"
    const call = rowOf(calls.data, row.call)
    const kind = JSON.parse(kinds.data.json[call.kind])
    const times = [
      ["queued", call.queued],
      [call.awaited >= 0 ? `waiting for rank ${call.awaited}` : "waiting", call.waited],
      ["transferring", call.moved],
    ]
    return [
      `rank ${call.rank}, ${size(call.bytes)}: ${kind.operation} in ${kind.group_title}`,
      kind.place,
      kind.error,
      (kind.spans_a_graph ? [["for the whole CUDA graph", call.waited + call.moved]] : times)
        .filter(([, time]) => time > 0)
        .map(([what, time]) => `${duration(time)} ${what}`)
        .join(", "),
    ]
      .filter(Boolean)
      .join("\n")
  },
  pause: ({left, right}) => `Python's garbage collector: ${duration(right - left)}`,
  mark: ({text}) => text,
  lateness(picture, pointer) {
    const [who, late] = hoveredCell(picture, pointer)
    const isPooled = picture.width > picture.image.shape[1]
    return `${who}: ${duration(late)} late, ${isPooled ? "near" : "in"} ${axis.axis_label} ${numberAt(picture, pointer.x)}`
  },
  memory(picture, pointer) {
    const [who, bytes] = hoveredCell(picture, pointer)
    return `${who}: ${size(bytes)} allocated`
  },
}
