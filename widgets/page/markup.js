// The panels' HTML, as views/markup.py writes it. Every piece of text passes through `escaped`.

const escaped = (text) => String(text).replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`)
const tag = (name, text, kind = "") => `<${name} class="${kind}">${escaped(text)}</${name}>`
const items = (spans) => `<div class="items">${spans.join("")}</div>`
const figure = (value, name) => `<span><b>${escaped(value)}</b> ${tag("span", name, "faint")}</span>`
const key = (colour, name, shape = "") => `<span><i class="swatch ${shape}" style="background:${colour}"></i>${escaped(name)}</span>`
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`
const total = (values) => values.reduce((sum, value) => sum + value, 0)
const highest = (values, least = 0) => values.reduce((most, value) => value > most ? value : most, least)

function facts(rows) {
  const cells = rows.filter(([, value]) => value).map(([name, value]) => `<tr><td>${escaped(name)}</td><td>${escaped(value)}</td></tr>`)
  return `<table class="facts">${cells.join("")}</table>`
}

function ledgerTable(entries) {
  const whole = highest(entries.map(([, , bytes]) => bytes), 1)
  const rows = entries.map(([depth, name, bytes]) => `<tr><td style="padding-left:${depth * 10}px">${name}</td>
    <td class="share"><div style="width:${100 * bytes / whole}%"></div></td><td>${bytes === null ? "unknown" : size(bytes)}</td></tr>`)
  return `<table class="facts">${rows.join("")}</table>`
}

function tileDetails({history, cursor}, tile) {
  const where = ["Address", `0x${tile.address.toString(16)}`]
  const bytes = tile.size.toLocaleString("en")
  if (tile.block === undefined) return tag("h4", `${size(tile.size)}, free`) + facts([["Bytes", bytes], where])
  const block = Object.fromEntries(Object.entries(history.blocks).map(([name, column]) => [name, column[tile.block]]))
  const [born, freeing, freed] = [block.born, block.freeing, block.freed].map((moment) => history.times[moment])
  const owner = history.owners[block.owner]
  return tag("h4", `${size(tile.size)}, ${cursor < freeing ? "live" : cursor < freed ? "pending free" : "freed"}`) + facts([
    ["Bytes", bytes + (block.requested === tile.size ? "" : ` (${block.requested.toLocaleString("en")} asked)`)],
    ["Age", born ? duration(Math.max(cursor - born, 0) / 1e9) : "older than the recording"],
    ["Lived for", born && freeing < Infinity && duration((freeing - born) / 1e9)],
    ["Module", owner.module], ["Phase", owner.phase], ["Stream", history.onGpu && history.origins[block.origin].stream], where,
  ]) + owner.stack
}

// Rows to a source's columns. Columns that the rows lack are left empty.
function setRows(source, rows) {
  source.data = Object.fromEntries(Object.keys(source.data).map((name) => [name, rows.map((row) => row[name] ?? 0)]))
}
