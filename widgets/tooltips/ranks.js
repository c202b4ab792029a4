// The tooltips of the Collectives tab.

// The value under the pointer in a picture with a row for each rank, and whose it is.
function hoveredCell(picture, pointer) {
  const {row, index} = cellAt(picture, pointer)
  const [first, last] = [ranks.data.first[row], ranks.data.last[row]]
  return [first === last ? `rank ${first}` : `ranks ${first} to ${last}, at most`, picture.image[index]]
}

const tooltips = {
  call(row) {
    if (row.call < 0) return "Many collectives\nZoom in to tell them apart"
    const call = rowOf(calls.data, row.call)
    const kind = JSON.parse(kinds.data.json[call.kind])
    const times = [
      ["queued", call.queued],
      ["waiting", call.waited],
      ["transferring", call.moved],
    ]
    return [
      `rank ${call.rank}, ${size(call.bytes)}: ${kind.operation} in ${kind.group_title}`,
      kind.place,
      kind.error,
      times
        .filter(([, time]) => time > 0)
        .map(([what, time]) => `${duration(time)} ${what}`)
        .join(", "),
    ]
      .filter(Boolean)
      .join("\n")
  },
  pause: ({left, right}) => `Python's garbage collector: ${duration(right - left)}`,
  absence: () => "The other ranks are waiting for this one",
  lateness(picture, pointer) {
    const [who, late] = hoveredCell(picture, pointer)
    return `${who}: ${duration(late)} late, at number ${Math.round(pointer.x)}`
  },
  memory(picture, pointer) {
    const [who, bytes] = hoveredCell(picture, pointer)
    return `${who}: ${size(bytes)} allocated`
  },
}
