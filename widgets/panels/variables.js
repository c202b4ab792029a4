// Draws a VariablesFrame. The browser itself opens a row, and copies its line, so both work while a cell runs.

const KINDS = {
  autograd_graph: "keeps an autograd graph",
  output_cache: "a cell's output",
  traceback: "kept by the last error",
  cycle: "garbage",
  shared: "held jointly",
}
// A page that is not served over HTTPS or from localhost has no clipboard API.
const COPY = `
  const area = Object.assign(document.createElement('textarea'), {value: this.previousSibling.textContent})
  const bySelection = () => { this.after(area); area.select(); const ok = document.execCommand('copy'); area.remove(); return ok }
  Promise.resolve().then(() => navigator.clipboard.writeText(area.value)).then(() => true, bySelection).then((ok) => { this.textContent = ok ? 'Copied' : 'Failed'
    setTimeout(() => this.textContent = 'Copy', 1500)
  })`
  .trim()
  .replaceAll("\n", ";")

function when({moment, cell, age, is_watched, waits_for}) {
  const [after, within] = cell === null ? ["", ""] : [` after cell [${cell}]`, ` in cell [${cell}]`]
  const then = {
    start: "when the recording began",
    oom: `just after memory ran out${within}`,
    end: "when the recording ended",
  }
  const said = `Listed ${then[moment] ?? (after.trim() || "between cells")}`
  const ago = age >= 1 ? `, ${duration(Math.round(age))} before the timeline's end.` : "."
  if (!is_watched) return said + ago
  return (
    said +
    ago +
    (waits_for === null ? " It refreshes after each cell." : ` It refreshes when cell [${waits_for}] ends.`)
  )
}

function summary(frame) {
  const held = total(frame.variables.map(({retained}) => retained))
  const remark = frame.incomplete ? tag("div", frame.incomplete, "doubtful") : ""
  return items([figure(size(held), "in tensors"), tag("span", when(frame), "faint")], "wrapping") + remark
}

// Deleting a variable whose memory is all shared frees nothing, so it is offered no line.
function row({name, kind, type, retained, reachable, line, parts: inside}, most, opened) {
  const bar = (bytes) => `<i style="width:${((100 * bytes) / most).toFixed(1)}%"></i>${size(bytes)}`
  const paste =
    line && retained
      ? `<code>${line.split("\n").map(escaped).join("\n")}</code><button onclick="${escaped(COPY)}">Copy</button>`
      : ""
  const cells =
    tag("b", name) +
    `<span>${escaped(type)} ${Object.hasOwn(KINDS, kind) ? tag("span", KINDS[kind], "kind") : ""}</span>` +
    `<span class="amount">${retained ? bar(retained) : tag("span", "nothing alone", "faint")}</span>` +
    `<span class="reach">${size(reachable)}</span><span class="paste">${paste}</span>`
  if (!inside.length) return `<div class="variable"><div class="cells">${cells}</div></div>`
  const lines = inside.map(
    ([part, what, bytes]) =>
      `<div class="cells part">${tag("span", part)}${tag("span", what)}<span></span>${tag("span", size(bytes), "reach")}</div>`,
  )
  return (
    `<details class="variable" data-name="${escaped(name)}" ${opened.has(printable(name)) ? "open" : ""}>` +
    `<summary class="cells">${cells}</summary>${lines.join("")}</details>`
  )
}

function table({variables}) {
  if (!variables.length) return tag("div", "No tensor held any of this device's memory then.", "empty")
  const shown = cb_context.index.find_one(parts.table)?.el.shadowRoot.querySelectorAll("details[open]") ?? []
  const opened = new Set([...shown].map(({dataset}) => dataset.name))
  const most = highest(
    variables.map(({retained}) => retained),
    1,
  )
  const head =
    '<b>Name</b><b>Type</b><b class="amount" title="What is freed if only this is deleted">Deleting frees</b>' +
    '<b class="reach" title="All that it refers to, with what others hold too">Reaches</b><b class="paste">To free it, run</b>'
  return `<div class="variables ${variables.some(({line, retained}) => line && retained) ? "" : "no-lines"}"><div class="cells head">${head}</div>${variables.map((each) => row(each, most, opened)).join("")}</div>`
}

const panel = {
  reasons: {
    after_the_cell: "Your variables will be listed as soon as no cell is running. Searching would hold up the cell.",
    not_yet: "A job lists its variables when it ends, or runs out of memory. This one is still running.",
    none_saved:
      "This recording lists no variables. A job saves them when it ends or runs out of memory, but not if it is " +
      "killed, and a redacted copy or an older gpuviz leaves them out.",
    imported: "Another tool's file names no variables. In a notebook, %gpuviz who lists them, with no recording.",
    switched_off: "Variables were not searched, because GPUVIZ_OFF has holder_search.",
  },

  input: {content: {press: () => act({})}},

  draw(frame) {
    set(parts.summary, {text: summary(frame)})
    // Drawing the same rows again would take the focus from them.
    const rows = JSON.stringify(frame.variables)
    if (rows !== parts.table.gpuvizRows) set(parts.table, {text: table(frame)})
    parts.table.gpuvizRows = rows
  },
}
