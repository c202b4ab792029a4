// A frame travels in a Bokeh data source, as JSON with its arrays beside it. gpuviz/views/frames.py defines each frame.

function readFrame(source) {
  const {
    json: [text],
    arrays: [arrays],
  } = source.data
  return text && JSON.parse(text, (_, value) => (value?.$array === undefined ? value : arrays[value.$array]))
}

function writeFrame(source, frame) {
  const arrays = []
  const text = JSON.stringify(frame, (_, value) =>
    ArrayBuffer.isView(value) ? {$array: arrays.push(value) - 1} : value,
  )
  source.data = {json: [text], arrays: [arrays]}
}
