// Formats sizes, durations and counts exactly as gpuviz/units.py does. A test compares the two.

const numberFormats = (globalThis.gpuvizNumberFormats ??= {
  whole: new Intl.NumberFormat("en", {maximumFractionDigits: 0, roundingMode: "halfEven"}),
  short: new Intl.NumberFormat("en", {maximumSignificantDigits: 3, roundingMode: "halfEven"}),
})
const whole = (value) => numberFormats.whole.format(value)
// Python rounds a float's exact binary value, while Intl would round its shortest decimal form.
const short = (value) => numberFormats.short.format(value.toPrecision(30))
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`
const total = (values) => values.reduce((sum, value) => sum + value, 0)
const addTo = (sums, name, value) => sums.set(name, (sums.get(name) ?? 0) + value)
const highest = (values, least = 0) => values.reduce((most, value) => (value > most ? value : most), least)

function sizeUnit(bytes) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log2(Math.abs(bytes) || 1) / 10)))
  return [["B", "KiB", "MiB", "GiB", "TiB"][power], 2 ** (10 * power)]
}

function size(bytes) {
  if (bytes === null) return "unknown"
  const [name, unit] = sizeUnit(bytes)
  const value = bytes / unit
  return `${unit === 1 || Math.abs(value) >= 100 ? whole(value) : short(value)} ${name}`
}

// Sizes for one sentence. Any that differ, but would look equal, get more digits, or else are given in bytes.
function distinctSizes(...values) {
  let texts = values.map(size)
  for (const digits of [4, 5, 6, null]) {
    const looksEqual = (at) => texts.some((text, other) => text === texts[at] && values[other] !== values[at])
    texts = texts.map((text, at) => (looksEqual(at) ? withDigits(values[at], digits) : text))
  }
  return texts
}

function withDigits(bytes, digits) {
  if (!digits) return `${whole(bytes)} B`
  const [name, unit] = sizeUnit(bytes)
  const format = new Intl.NumberFormat("en", {maximumSignificantDigits: digits, roundingMode: "halfEven"})
  return `${format.format((bytes / unit).toPrecision(30))} ${name}`
}

function duration(seconds) {
  const nanoseconds = Math.round(seconds * 1e9)
  const units = [
    ["h", 3600e9, 2],
    ["min", 60e9, 2],
    ["s", 1e9, 1],
    ["ms", 1e6, 1],
    ["µs", 1e3, 1],
  ]
  const [name, unit] = units.find(([, length, least]) => nanoseconds >= length * least) ?? ["ns", 1]
  const value = nanoseconds / unit
  return `${value >= 100 ? whole(value) : short(value)} ${name}`
}

// An axis label, with enough decimals to tell neighbouring ticks apart.
function tickLabel(tick, ticks, [name, unit]) {
  const step = ticks.length > 1 ? Math.abs(ticks[1] - ticks[0]) / unit : 1
  const decimals = step >= 1 ? 0 : Math.min(9, Math.ceil(-Math.log10(step) - 1e-6) + (unit > 1 ? 1 : 0))
  return tick === 0 ? "0" : `${+(tick / unit).toFixed(decimals)} ${name}`
}
