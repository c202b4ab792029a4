// The HTML that panels share. All text passes through `escaped`, so a name can never become markup.

// Control characters and direction overrides are shown as escapes, as gpuviz/terminal.py shows them.
const printable = (text) =>
  String(text).replace(/[\p{Cc}\p{Cs}\p{Bidi_Control}\u2028\u2029]/gu, (character) => {
    const code = character.charCodeAt(0).toString(16)
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`
  })
const escaped = (text) => printable(text).replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`)
const tag = (name, text, kind = "") => `<${name} class="${kind}">${escaped(text)}</${name}>`
const hint = (text) => tag("p", text, "faint")
const items = (spans, kind = "") => `<div class="items ${kind}">${spans.filter(Boolean).join("")}</div>`
const figure = (value, name) => `<span><b>${escaped(value)}</b> ${tag("span", name, "faint")}</span>`

// A click on it opens the Code tab at that line, if the screen has that tab. See input.js.
const codeLink = (file, line, html) =>
  `<a class="to-code" data-code="${escaped(JSON.stringify({file, line}))}">${html}</a>`

const CHARACTER_PX = 6.4

// As much of a label as fits in a box on a plot.
function clipped(label, pixels) {
  const room = Math.floor((pixels - 6) / CHARACTER_PX)
  return label.length <= room ? label : room > 3 ? `${label.slice(0, room - 1)}…` : ""
}

function key(colour, name, shape = "", tooltip = name) {
  return `<span title="${escaped(tooltip)}"><i class="swatch ${shape}" style="background:${colour}"></i>${escaped(name)}</span>`
}

// A table of names and values. A row with no value is left out.
function facts(rows) {
  const cells = rows
    .filter(([, value]) => value)
    .map(([name, value]) => `<tr><td>${escaped(name)}</td><td>${escaped(value)}</td></tr>`)
  return `<table class="facts pairs">${cells.join("")}</table>`
}

function stackDetails({stack, place, phase}, heading = "Allocated at") {
  if (!stack.length) return hint(`Owner: ${place}.`)
  const lines = stack.map(
    (line) =>
      `<div class="frame ${line.own ? "own" : ""}" title="${escaped(line.file)}">` +
      (line.own && line.text ? codeLink(line.file, line.line, escaped(line.place)) : escaped(line.place)) +
      ` ${tag("span", line.function, "faint")}${line.text ? tag("code", line.text) : ""}</div>`,
  )
  return tag("h4", phase === "backward" ? "Forward line that caused it" : heading) + lines.join("")
}

function blockDetails(block) {
  const title = tag("h4", `${size(block.size)}, ${block.state}`)
  if (!block.owner)
    return (
      title +
      facts([
        ["Bytes", whole(block.size)],
        ["Address", block.address],
      ])
    )
  return (
    title +
    facts([
      ["Role", block.role],
      ["Tensor", block.tensor],
      ["Operator", block.operator],
      ["Bytes", whole(block.size)],
      ["Asked for", block.requested !== block.size && whole(block.requested)],
      ["Age", block.age === null ? "older than the recording" : duration(block.age)],
      ["Lived for", block.lived !== null && duration(block.lived)],
      ["Module", block.owner.module],
      ["Phase", block.owner.phase],
      ["Stream", block.stream],
      ["Pool", block.pool],
      ["Address", block.address],
    ]) +
    stackDetails(block.owner)
  )
}

// Words to add to a result that the recording has moved on from.
const asOf = (seconds) => (seconds === null ? "" : `as of ${seconds.toFixed(1)} s`)

function holdersDetails(holders) {
  if (!holders) return ""
  if (!holders.names.length) return tag("h4", "It has been freed")
  const names = `<div class="frame">${holders.names.map((name) => tag("code", name)).join("")}</div>`
  return tag("h4", holders.as_of === null ? "Held now by" : `Held, ${asOf(holders.as_of)}, by`) + names
}
