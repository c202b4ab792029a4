// The tooltips of the Segments, Owners, Host and Steps tabs.

const tooltips = {
  block(row) {
    if (row.count > 1) return `${row.count} small blocks, ${size(row.size)}\nZoom in to tell them apart`
    const state = ["live", "pending free", "free"][row.state]
    const lines = [`${size(row.size)}, ${state}, in a segment of ${size(row.segment_size)}`]
    if (state !== "free") lines.push(row.summary)
    if (state === "pending free") lines.push("waiting for another stream to finish with it")
    const buffer = buffers.data.left.findIndex((left, i) => left === row.left && buffers.data.top[i] === row.top)
    if (buffer >= 0) lines.push(`a buffer of ${buffers.data.call[buffer]}`)
    if (row.registered) lines.push("registered with NCCL (inferred from torch's settings)")
    if (row.age >= 0) lines.push(`allocated ${duration(row.age)} before the cursor`)
    return lines.join("\n")
  },
  flame: ({bytes, name}) => `${size(bytes)}  ${name}`,
  pinned: ({resident, total, shared, held, in_use}) =>
    [
      resident > 0 && `${size(resident)} resident`,
      total > resident && `${size(total - resident)} more in child processes`,
      shared > 0 && `${size(shared)} in /dev/shm`,
      held > 0 && `${size(held)} pinned${in_use >= 0 ? `, of which ${size(in_use)} is in use` : ""}`,
    ]
      .filter(Boolean)
      .join("\n"),
  step: ({step, time, name}) => `step ${whole(step)}: ${duration(time)}, ${name}`,
}
