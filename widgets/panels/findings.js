// Draws a FindingsFrame.

function findingDetails({kind, is_problem, message, code, notes}) {
  const line = code ? `<div class="frame own">${tag("code", code)}</div>` : ""
  const evidence = notes.map((note) => tag("div", note, "faint")).join("")
  const title = kind.replace("_", " ") + (is_problem ? "" : " (hint)")
  return `<div class="finding ${is_problem ? "" : "hint"}">${tag("b", title, "kind")} ${escaped(message)}${line}${evidence}</div>`
}

const panel = {
  reasons: {
    findings_to_come: "Looking for problems …",
    no_findings: "Nothing to report. Running out of memory, leaks, wasted memory, stragglers and hangs would be explained here.",
  },

  draw({findings, more, as_of, earlier_attempts}) {
    parts.rows.forEach((row, i) => {
      set(row, {visible: i < findings.length})
      set(parts.texts[i], {text: i < findings.length ? findingDetails(findings[i]) : ""})
    })
    const remarks = more ? [`\`gpuviz report\` lists ${more} more.`, ...earlier_attempts] : earlier_attempts
    if (as_of !== null) remarks.unshift(`These are the findings ${asOf(as_of)}. They are updated as the job runs.`)
    set(parts.footer, {text: remarks.map(hint).join("")})
  },
}
