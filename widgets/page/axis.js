// Maps times to positions on the axis, as TimeScale does in gpuviz/analysis/blocks/folds.py. Both are nanoseconds.

// Halves go to the even neighbour, as they do in Python.
const rounded = (value) => (Math.abs(value % 1) === 0.5 ? 2 * Math.round(value / 2) : Math.round(value))

class TimeScale {
  constructor(folds) {
    this.data = folds
  }

  position(time) {
    return toPosition(this, time)
  }

  time(position) {
    return rounded(toTime(this, position))
  }

  // Plots and frames give positions in seconds.
  seconds(time) {
    return this.position(time) / 1e9
  }

  // The times at which `count` columns of equal width begin, and then `end`.
  edges(start, end, count) {
    const [left, right] = [this.position(start), this.position(end)]
    return indexes(0, count + 1).map((c) => this.time(left + ((right - left) / count) * c))
  }

  // Cuts a span of `count` columns at each fold's edges. Returns each piece's start, end and columns.
  pieces(start, end, count) {
    const cuts = [
      start,
      ...distinct([...this.data.start, ...this.data.end]).filter((time) => start < time && time < end),
      end,
    ]
    const width = (from, to) => this.position(to) - this.position(from)
    return cuts
      .slice(1)
      .map((to, i) => [
        cuts[i],
        to,
        Math.max(Math.ceil((width(cuts[i], to) / Math.max(width(start, end), 1)) * count), 1),
      ])
  }
}
