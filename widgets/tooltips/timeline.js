// The tooltips of the timeline and its axis. Each returns plain text. See `tooltip` in gpuviz/views/drawing/style.py.

const tooltips = {
  column(row) {
    const when = toTime(folds, row.x).toFixed(3)
    const lines = [`${when} s: ${size(row.allocated)} allocated, ${size(row.reserved)} reserved`]
    if (row.outside > 0) lines.push(`${size(row.outside)}  outside PyTorch`)
    legend.data.slot.forEach((slot, i) => {
      const bytes = row[`bytes${slot}`]
      if (bytes > 0) lines.push(`${size(bytes)}  ${legend.data.name[i]}`)
    })
    return lines.join("\n")
  },
  single: ({top, bottom, life, summary}) =>
    `${size(top - bottom)}${life >= 0 ? `, lived ${duration(life)}` : ""}\n${summary}`,
  range: ({name, length}) => `${name}\n${duration(length)}. Click to zoom to it.`,
  incident: ({text}) => text,
  fold: ({start, end}) => `${duration(end - start)} of start-up or idle time, collapsed`,
}
