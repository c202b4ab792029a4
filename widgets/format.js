// Helpers for tooltips and tick labels. views/style.py puts them in front of each formatter's body.

function sizeUnit(bytes) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log2(Math.abs(bytes) || 1) / 10)))
  return [["B", "KiB", "MiB", "GiB", "TiB"][power], 2 ** (10 * power)]
}

function size(bytes) {
  const [name, unit] = sizeUnit(bytes)
  const value = bytes / unit
  return `${value >= 100 ? Math.round(value).toLocaleString("en") : +value.toPrecision(3)} ${name}`
}

function duration(seconds) {
  const units = [["h", 3600, 7200], ["min", 60, 120], ["s", 1, 1], ["ms", 1e-3, 1e-3], ["µs", 1e-6, 0]]
  const [name, unit] = units.find(([, , from]) => Math.abs(seconds) >= from)
  return `${+(seconds / unit).toPrecision(3)} ${name}`
}

// Enough decimals to tell neighbouring ticks apart.
function tickLabel(tick, ticks, [name, unit]) {
  const step = ticks.length > 1 ? Math.abs(ticks[1] - ticks[0]) / unit : 1
  const decimals = step >= 1 ? 0 : Math.min(9, Math.ceil(-Math.log10(step) - 1e-6) + (unit > 1 ? 1 : 0))
  return tick === 0 ? "0" : `${+(tick / unit).toFixed(decimals)} ${name}`
}
