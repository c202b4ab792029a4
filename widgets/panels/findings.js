// Draws a FindingsFrame.

// An indented note is a line to paste.
const noteLine = (note) => (note.startsWith("  ") ? tag("code", note.slice(2), "paste") : tag("div", note, "faint"))

function ownLine({code, link}, introduction) {
  if (!code) return ""
  const line = link ? codeLink(...link, tag("code", code)) : tag("code", code)
  return `<div class="frame own">${introduction ? tag("div", introduction, "faint") : ""}${line}</div>`
}

function findingDetails(finding) {
  const {kind, is_problem, message, notes, card} = finding
  if (card) return card + ownLine(finding, "It failed at:")
  const lines = notes.map(noteLine)
  // The job's own line comes after the fixes, so that it is not taken for one.
  const afterFixes = notes.findLastIndex((note) => note.startsWith("  ")) + 1
  lines.splice(afterFixes, 0, ownLine(finding, afterFixes > 0 && (kind === "oom" ? "It failed at:" : "Your line now:")))
  const title = kind.replace("_", " ") + (is_problem ? "" : " (hint)")
  return `<div class="finding ${is_problem ? "" : "hint"}">${tag("b", title, "kind")} ${escaped(message)}${lines.join("")}</div>`
}

const panel = {
  reasons: {
    findings_to_come: "Looking for problems …",
    no_findings:
      "Nothing to report. Running out of memory, leaks, wasted memory, stragglers and hangs would be explained here.",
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
