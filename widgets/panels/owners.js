// Draws an OwnersFrame: the table, the flame graph, the layers and the ledger.

const MOST_ROWS = 200
const FLAME_ROWS = 12
const NARROWEST_BOX = 0.002
const largestFirst = (a, b) => b.bytes - a.bytes || (a.name < b.name ? -1 : 1)

const byText = (name) => (a, b) => a[name].localeCompare(b[name], "en", {numeric: true}) || largestFirst(a, b)
const ORDERS = {
  Size: largestFirst,
  Blocks: (a, b) => b.blocks - a.blocks || largestFirst(a, b),
  Line: byText("place"),
  Module: byText("module"),
}
const rowName = (place, module, phase) => [place, module ?? "", phase ?? ""].join("\n")
const sortedBy = () => parts.table.gpuvizOrder ?? "Size"

// The rows that match the search, in order. Owners that share a line, a module and a phase are merged.
function tableRows({owners, owner: selected}) {
  const sites = new Map()
  for (const owner of owners) {
    const name = rowName(owner.place, owner.module, owner.phase)
    const site = sites.get(name) ?? {...owner, name, bytes: 0, blocks: 0, tensors: new Map()}
    for (const [form, bytes] of Object.entries(owner.tensors)) addTo(site.tensors, form, bytes)
    sites.set(name, {...site, bytes: site.bytes + owner.bytes, blocks: site.blocks + owner.blocks})
  }
  const words = (parts.search.value_input ?? "").toLowerCase().split(/\s+/)
  const lit = selected && rowName(selected.place, selected.folded_module, selected.phase)
  return [...sites.values()]
    .filter(({name, code, tensors}) =>
      words.every((word) => [name, code, ...tensors.keys()].join(" ").toLowerCase().includes(word)),
    )
    .sort(ORDERS[sortedBy()])
    .map((site) => ({...site, selected: site.name === lit}))
}

// The dtype and shape that hold most of a row's bytes. The tooltip lists the next ones.
function mainTensor(tensors, bytes) {
  const forms = [...tensors].map(([name, held]) => ({name, bytes: held})).sort(largestFirst)
  if (!forms.length) return ""
  const tooltip = forms
    .slice(0, 8)
    .map((form) => escaped(`${size(form.bytes)}  ${form.name}`))
    .join("&#10;")
  return `<span class="tensor" title="${tooltip}">${escaped(forms[0].name)}${forms[0].bytes < bytes ? ",\u00a0…" : ""}</span>`
}

// Text wraps, so that a line is never cut off however narrow the table is.
function drawTable(frame) {
  const rows = tableRows(frame)
  const head = Object.keys(ORDERS).map(
    (name) => `<th data-order="${name}" class="${name === sortedBy() ? "sorted" : ""}">${name}</th>`,
  )
  const body = rows
    .slice(0, MOST_ROWS)
    .map(
      ({number, selected, slot, bytes, blocks, place, link, code, module, phase, tensors}) =>
        `<tr class="owner" data-owner="${number}" aria-selected="${selected}">` +
        `<td><i class="swatch" style="background:${look.OWNERS[slot]}"></i>${size(bytes)}</td><td>${whole(blocks)}</td>` +
        `<td>${escaped(place)}</td><td>${escaped(module)} ${tag("span", phase, "faint")}</td>` +
        `<td>${mainTensor(tensors, bytes)}</td><td>${tag("code", code, "faint")}</td>` +
        `<td>${link ? codeLink(...link, "Code ›") : ""}</td></tr>`,
    )
  const more =
    rows.length > MOST_ROWS ? hint(`${counted(rows.length - MOST_ROWS, "more row")}. Search to find them.`) : ""
  set(parts.table, {
    text: `<table class="owners"><thead><tr>${head.join("")}<th>Tensor</th></tr></thead>${body.join("")}</table>${more}`,
  })
}

function layersTable(entries) {
  const [layers, roles] = [new Map(), new Map()]
  for (const [layer, role, bytes] of entries) {
    addTo(layers.get(layer) ?? layers.set(layer, new Map()).get(layer), role, bytes)
    addTo(roles, role, bytes)
  }
  if (!layers.size) return hint("Nothing that is live at the cursor belongs to a module.")
  const columns = [...roles]
    .map(([name, bytes]) => ({name, bytes}))
    .sort(largestFirst)
    .map(({name}) => name)
  const rows = [...layers].map(([name, sizes]) => ({name, sizes, bytes: total([...sizes.values()])})).sort(largestFirst)
  const line = (cell, texts) => `<tr>${texts.map((text) => tag(cell, text)).join("")}</tr>`
  const body = rows
    .slice(0, MOST_ROWS)
    .map(({name, sizes, bytes}) =>
      line("td", [name, size(bytes), ...columns.map((role) => (sizes.has(role) ? size(sizes.get(role)) : ""))]),
    )
  return `<table class="figures">${line("th", ["Layer", "Total", ...columns])}${body.join("")}</table>`
}

function sortBy(frame, order) {
  parts.table.gpuvizOrder = order
  drawTable(frame)
}

// A click on the selected row clears the selection.
function pressTable(frame, target) {
  const [row, heading] = [target.closest("[data-owner]"), target.closest("[data-order]")]
  if (row) act({owner: row.getAttribute("aria-selected") === "true" ? null : +row.dataset.owner, cursor: frame.cursor})
  if (heading) sortBy(frame, heading.dataset.order)
}

function tableKeys(frame, {key}, around, element) {
  const [rows, orders] = [tableRows(frame).slice(0, MOST_ROWS), Object.keys(ORDERS)]
  const [down, right] = [{ArrowUp: -1, ArrowDown: 1}[key], {ArrowLeft: -1, ArrowRight: 1}[key]]
  const next = rows.findIndex(({selected}) => selected) + down
  if (rows[next]) {
    element.shadowRoot
      .querySelector(".bk-Div")
      .shadowRoot.querySelectorAll(".owner")
      [next].scrollIntoView({block: "nearest"})
    act({owner: rows[next].number, cursor: frame.cursor})
  }
  if (right) sortBy(frame, orders.at((orders.indexOf(sortedBy()) + right) % orders.length))
  if (key === "Escape") act({owner: null, cursor: frame.cursor})
  return Boolean(down || right || key === "Escape")
}

function callTree({owners, steps}) {
  const root = {bytes: 0, children: new Map()}
  for (const owner of owners) {
    let branch = root
    root.bytes += owner.bytes
    for (const [name, text] of owner.path.map((step) => steps[step])) {
      if (!branch.children.has(name)) branch.children.set(name, {name, text, owner, bytes: 0, children: new Map()})
      branch = branch.children.get(name)
      branch.bytes += owner.bytes
    }
  }
  return root
}

// Callers are above the lines and modules that they lead to. Boxes are cut to the zoom, so their labels stay in view.
function drawFlameGraph(frame) {
  const [root, {start, end}, boxes] = [callTree(frame), parts.flame.x_range, []]
  const pixels = (parts.flame.inner_width || 600) / (end - start)
  const visit = (branch, at, depth) => {
    for (const {name, text, owner, bytes, children} of [...branch.children.values()].sort(largestFirst)) {
      const share = bytes / root.bytes
      if (share < NARROWEST_BOX) return
      const [left, right] = [Math.max(at, start), Math.min(at + share, end)]
      const leadsToOne = children.size < 2 && [...children.values()].every((child) => !child.children.size)
      if (left < right)
        boxes.push({
          left,
          right,
          top: depth,
          bottom: depth + 1,
          middle: depth + 0.5,
          name: `${name}\n${text}`,
          bytes,
          number: owner.number,
          colour: look.TINTS[leadsToOne ? owner.slot : look.OTHER],
          label: clipped(printable(`${name}  ${text}`), (right - left) * pixels),
        })
      visit({children}, at, depth + 1)
      at += share
    }
  }
  visit(root, 0, 0)
  setRows(parts.boxes, boxes)
  set(parts.flame.y_range, {
    start: highest(
      boxes.map(({bottom}) => bottom),
      FLAME_ROWS,
    ),
  })
}

// An indented table with a bar for each entry. An entry is [depth, name, bytes, tooltip].
function breakdown(entries) {
  const most = highest(
    entries.map(([, , bytes]) => bytes),
    1,
  )
  const rows = entries.map(
    ([depth, name, bytes, tooltip = ""]) =>
      `<tr title="${escaped(tooltip)}"><td style="padding-left:${depth * 10}px">${escaped(name)}</td>` +
      `<td class="share"><div style="width:${((100 * bytes) / most).toFixed(1)}%"></div></td><td>${size(bytes)}</td></tr>`,
  )
  return `<table class="facts">${rows.join("")}</table>`
}

// Each entry is the sum of those one level below it.
function ledgerEntries({total: device, outside, others, cached, pooled, pending, allocated, requested}) {
  const reserved = cached + pending + allocated
  const theirs = Math.min(others, outside)
  const outsideEntries =
    outside === null || others === null
      ? [[1, "Outside PyTorch", outside, "CUDA context, NCCL, libraries and other processes"]]
      : [
          [1, "Other processes", theirs],
          [1, "Outside PyTorch", outside - theirs, "This process: CUDA context, NCCL, libraries"],
        ]
  return [
    [0, "Device", device],
    [
      1,
      "Free",
      device === null || outside === null ? null : Math.max(device - outside - reserved, 0),
      "No process holds it",
    ],
    ...outsideEntries,
    [1, "Reserved", reserved, "PyTorch's segments"],
    [2, "Cached", cached - pooled, "Free blocks that PyTorch keeps for reuse"],
    ...(pooled ? [[2, "Held by graphs", pooled, "Unused now, but kept for a CUDA graph or a MemPool"]] : []),
    [2, "Pending free", pending, "Freed, but another stream may still use it"],
    [2, "Allocated", allocated],
    [3, "Rounding", allocated - requested, "Blocks are rounded up from the requested size"],
    [3, "Tensors", requested],
  ]
}

// The end of a module's path says the most, and the tooltip has all of it.
const lastParts = (path) => (path.length <= 20 ? path : `…${path.slice(-20).replace(/^[^.]*\./, "")}`)

function madeOf(roles) {
  const entries = roles
    .map((part) => ({...part, name: part.role}))
    .sort(largestFirst)
    .flatMap(({role, bytes, modules}) => [
      [0, role.replace("unknown or ", ""), bytes, role],
      ...modules
        .map(([name, held]) => ({name, bytes: held}))
        .filter(({name}) => name)
        .sort(largestFirst)
        .slice(0, 3)
        .map(({name, bytes: held}) => [1, lastParts(name), held, name]),
    ])
  return tag("h4", "Made of") + breakdown(entries)
}

function side({owners, ledger, made_of, block, owner, holders}) {
  const live = total(owners.map(({bytes}) => bytes))
  const ownerDetails = () =>
    tag("h4", owner.place) +
    facts([
      ["Module", owner.folded_module],
      ["Phase", owner.phase],
    ]) +
    stackDetails(owner)
  const selected = block ? blockDetails(block) : owner ? ownerDetails() : ""
  return [
    holdersDetails(holders),
    selected,
    made_of ? madeOf(made_of) : "",
    tag("h4", `At the cursor: ${size(live)} live`),
    breakdown(ledger ? ledgerEntries(ledger) : [[0, "Tensors", live, "As far as the recording knows"]]),
    selected ? "" : hint(owners.length ? "Click a row or a box for its stack." : "Nothing is live at the cursor."),
    owners.some(({module}) => module.includes("*"))
      ? hint("In a module's name, * stands for every repeated layer.")
      : "",
  ].join("")
}

const panel = {
  reasons: {no_device: "This recording holds no allocations, so there are no owners to list.", trimmed: TRIMMED},

  draw(frame) {
    drawTable(frame)
    drawFlameGraph(frame)
    set(parts.layers, {text: frame.layers ? layersTable(frame.layers) : hint("Drawing …")})
    set(parts.side, {text: side(frame)})
  },

  rangesupdate: drawFlameGraph,

  changed: (frame, model) => (model === parts.flame ? drawFlameGraph(frame) : drawTable(frame)),

  input: {around: {key: tableKeys, press: pressTable}},

  tap({cursor}, {x, y}) {
    const {left, right, top, bottom, number} = parts.boxes.data
    act({owner: number.find((_, i) => left[i] <= x && x < right[i] && top[i] <= y && y < bottom[i]) ?? null, cursor})
  },
}
