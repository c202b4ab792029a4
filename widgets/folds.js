// Converts between true seconds and positions on the axis, as gpuviz/analysis/blocks/folds.py does.
// `folds` is a source with a row for each fold: its `start` and `end` in seconds, and its `left` and `right` on the axis.

function acrossFolds(value, [fromStart, fromEnd], [toStart, toEnd]) {
  const i = fromStart.findLastIndex((start) => start <= value)
  if (i < 0) return value
  if (value >= fromEnd[i]) return toEnd[i] + (value - fromEnd[i])
  return toStart[i] + ((value - fromStart[i]) / (fromEnd[i] - fromStart[i])) * (toEnd[i] - toStart[i])
}

const toTime = ({data: {start, end, left, right}}, position) => acrossFolds(position, [left, right], [start, end])
const toPosition = ({data: {start, end, left, right}}, seconds) => acrossFolds(seconds, [start, end], [left, right])
