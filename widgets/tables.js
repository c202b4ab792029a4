// Reads tables that are stored as columns, as Bokeh's sources are.

const rowOf = (columns, index) =>
  Object.fromEntries(Object.entries(columns).map(([name, column]) => [name, column[index]]))

// The cell that is nearest to a point, given the row of an image's source.
function cellAt(
  {
    image: {
      shape: [rows, columns],
    },
    x,
    y,
    width,
    height,
  },
  point,
) {
  const nearest = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1)
  const [row, column] = [nearest((point.y - y) / height, rows), nearest((point.x - x) / width, columns)]
  return {row, column, index: row * columns + column}
}

// The step or collective at a place on the lateness map's axis. `numbers` is empty where they have no gaps.
const numberAt = ({numbers, x}, place) => (numbers.length ? (numbers[Math.floor(place - x)] ?? "") : Math.round(place))
