// Supplies the StepsFrame. Python worked out the steps at export, so only the cursor changes.

function stepsFrame(page) {
  const frame = readFrame(page.named("steps-frame"))
  return frame.empty ? frame : {...frame, cursor: page.position(page.cursor)}
}
