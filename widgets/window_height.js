// Makes the screen as tall as the window, in a page that holds nothing else. views/screen.py shares out `--spare-height`.

const MOST_SPARE_PX = 1400

function fillWindow() {
  let spare = 0
  const fit = () => {
    const missing = Math.floor(innerHeight - document.documentElement.getBoundingClientRect().height)
    if (!document.querySelector(".gpuviz-drawn") || (missing >= 0 && missing < 3)) return
    spare = Math.min(Math.max(spare + missing, 0), MOST_SPARE_PX)
    document.documentElement.style.setProperty("--spare-height", `${spare}px`)
  }
  const soon = () => requestAnimationFrame(fit)
  new ResizeObserver(soon).observe(document.documentElement)
  addEventListener("resize", soon)
  new MutationObserver(soon).observe(document.body, {subtree: true, attributeFilter: ["class"]})
}

fillWindow()
