// Draws a CodeFrame: the listing, and beside it the other cells and files and the selected line's tensors.

const NO_LINE = 0 // It chooses a source and none of its lines.
const PROBLEMS = {
  oom: "ran out of memory",
  leak: "leaks",
  near_limit: "near the limit",
  wrong_device: "on the wrong GPU",
}
const TOKENS =
  /(#.*)|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\b(and|as|assert|async|await|break|class|continue|def|del|elif|else|except|finally|for|from|if|import|in|is|lambda|not|or|pass|raise|return|try|while|with|yield)\b/

// Splitting gives plain text, and then each of the pattern's groups in turn.
const coloured = (text) =>
  text
    .split(TOKENS)
    .map((part, i) =>
      !part ? "" : i % 4 ? tag("span", part, ["comment", "string", "keyword"][(i % 4) - 1]) : escaped(part),
    )
    .join("")

// A long recording is not read whole, so the cursor may find more than was seen.
const peakOf = ({peak, bytes}) => Math.max(peak, bytes)

function listingRow(line, index, {lines, selected}, most) {
  const {number, text, bytes, tensors, peak_tensors, called, problem} = line
  const gap =
    number > (lines[index - 1]?.number ?? number) + 1 ? '<tr class="gap"><td></td><td></td><td>⋮</td></tr>' : ""
  const [forms, peak] = [peak_tensors.length ? peak_tensors : tensors, peakOf(line)]
  const shape = forms.length ? tag("span", forms[0][0] + (forms.length > 1 ? ", …" : ""), "tensor faint") : ""
  const flag = problem ? tag("b", `◀ ${PROBLEMS[problem] ?? problem}`, "failed") : ""
  const code = text.trimStart()
  const bar = (held) => (held ? `<i style="width:${((100 * held) / most).toFixed(1)}%"></i>${size(held)}` : "")
  return (
    `${gap}<tr ${called === null ? "" : `data-row="${index}"`} aria-selected="${index === selected}">` +
    `<td class="amount">${bar(bytes)}</td>` +
    `<td class="amount peak" ${peak ? 'title="Move the cursor to this line\'s peak"' : ""}>${bar(peak)}</td>` +
    `<td class="faint">${escaped(number)}</td><td><code style="--indent:${text.length - code.length}">${coloured(code)}</code>${flag}${shape}</td></tr>`
  )
}

function listing(frame) {
  const most = highest(frame.lines.map(peakOf), 1)
  const head = `<th>At cursor</th><th>Its peak</th><th></th><th>${escaped(frame.sources[frame.shown].name)}<span>Largest tensors</span></th>`
  const rows = frame.lines.map((line, index) => listingRow(line, index, frame, most))
  return `<table class="listing"><thead><tr>${head}</tr></thead>${rows.join("")}</table>`
}

function lineDetails(line) {
  const forms = (title, list) =>
    list.length ? tag("h4", title) + facts(list.map(([form, held]) => [form, size(held)])) : ""
  const calls = line.bytes - line.own
  return (
    tag("h4", `Line ${line.number}`) +
    facts([
      ["At the cursor", size(line.bytes)],
      ["From your other lines that it calls", calls && size(calls)],
      ["At its peak", size(peakOf(line))],
    ]) +
    (line.peak ? `<p><a class="link peak">Move the cursor to its peak</a></p>` : "") +
    forms("Tensors at the cursor", line.tensors) +
    (line.bytes < line.peak ? forms("Tensors at its peak", line.peak_tensors) : "")
  )
}

function side({sources, shown, lines, selected, unplaced, is_complete}) {
  const choices = sources.map(
    ({name, file, bytes}, index) =>
      `<tr data-source="${index}" aria-selected="${index === shown}" title="${escaped(file)}">` +
      `${tag("td", name)}${tag("td", size(bytes))}</tr>`,
  )
  const {is_cell, was_edited} = sources[shown]
  const remarks = [
    was_edited && "This file was saved after the recording began, so its text may not be what ran.",
    !is_complete && "Peaks are from a part of this recording, so a line may have held more.",
    unplaced && `${size(unplaced)} has no line of yours: it is older than the recording, or only a library made it.`,
    selected === null &&
      "A line counts all that it calls, and the gradients that it causes. Click one for its tensors.",
    !is_cell && "A recording keeps only the code near lines that allocate, without its strings and comments.",
  ]
  return (
    (selected === null ? "" : lineDetails(lines[selected])) +
    tag("h4", "Your code, at the cursor") +
    `<table class="facts choices">${choices.join("")}</table>${remarks.filter(Boolean).map(hint).join("")}`
  )
}

// Scrolls once to the selected line, or in a new source to a problem or else the line that itself holds most.
// A hidden tab cannot scroll, so this waits for it.
function reveal({sources, shown, lines, selected}) {
  const {listing: model} = parts
  const [file, before] = [sources[shown].file, model.gpuvizRevealed]
  if (before?.file === file && (selected === null || before.selected === selected)) return
  const weights = lines.map(lines.some(({own}) => own) ? ({own}) => own : peakOf)
  const flagged = lines.findIndex(({problem}) => problem)
  const row = selected ?? (flagged < 0 ? weights.indexOf(highest(weights)) : flagged)
  const wanted = (model.gpuvizRevealed = {file, selected})
  let tries = 100
  const scroll = () => {
    const box = cb_context.index.find_one(model)?.el
    const line = box?.clientHeight && box.shadowRoot.querySelector(`[data-row="${row}"]`)
    if (model.gpuvizRevealed !== wanted) return
    if (!line) return tries-- ? setTimeout(scroll, 50) : (model.gpuvizRevealed = null)
    const top = line.getBoundingClientRect().top - box.getBoundingClientRect().top
    if (before?.file !== file || top < 24 || top + line.offsetHeight > box.clientHeight)
      box.scrollTop += top - box.clientHeight / 2
  }
  requestAnimationFrame(scroll)
}

function choose({sources, shown, lines}, row, toItsPeak = false) {
  const {called = NO_LINE, peak_at = null} = lines[row] ?? {}
  act({file: sources[shown].file, line: called, ...(toItsPeak && peak_at !== null && {cursor: peak_at})})
}

// A click on the selected line clears the selection.
function press(frame, target) {
  const [row, source, peak] = ["[data-row]", "[data-source]", ".peak"].map((selector) => target.closest(selector))
  if (source) act({file: frame.sources[source.dataset.source].file, line: NO_LINE})
  else if (peak) choose(frame, row ? +row.dataset.row : frame.selected, true)
  else if (row) choose(frame, +row.dataset.row === frame.selected ? null : +row.dataset.row)
}

function keys(frame, {key}) {
  const {sources, shown, lines, selected} = frame
  const rows = [...lines.keys()].filter((index) => lines[index].called !== null)
  const [down, right] = [{ArrowUp: -1, ArrowDown: 1}[key], {ArrowLeft: -1, ArrowRight: 1}[key]]
  if (down) choose(frame, rows[rows.indexOf(selected) + down] ?? selected)
  if (right) act({file: sources.at((shown + right) % sources.length).file, line: NO_LINE})
  if (key === "Enter") choose(frame, selected, true)
  if (key === "Escape") choose(frame, null)
  return Boolean(down || right || key === "Enter" || key === "Escape")
}

const panel = {
  reasons: {
    no_device: "This recording holds no allocations, so no line holds memory.",
    no_lines:
      "None of your lines has allocated on this device since the recording began. The Variables tab names what is older.",
    no_text:
      "This recording holds no source text: a redacted copy leaves it out. The Owners tab has each line's number.",
    imported: "A snapshot or a profiler's trace holds no source text. The Owners tab has each line's number and bytes.",
    trimmed: TRIMMED,
  },

  input: {content: {key: keys, press}},

  draw(frame) {
    set(parts.listing, {text: listing(frame)})
    set(parts.side, {text: side(frame)})
    reveal(frame)
  },
}
