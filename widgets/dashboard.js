// Shows the screen in the dashboard's page, over a websocket that it opens again whenever that is lost.
// The other end is gpuviz/views/hosts/visitors.py.

const RETRY_MS = 500,
  LONGEST_RETRY_MS = 5000
const DEAD_AFTER_MS = 8000 // The server sends a heartbeat every 2 s. A tunnel can die and never close the socket.

class DashboardView extends View {
  constructor(element, token) {
    super(element, "dashboard", [])
    Object.assign(this, {token, downloads: new Set()})
  }

  // The page's own path is the only one that is known to lead here through a proxy.
  address(path, query = {}) {
    return `${location.origin}${location.pathname.replace(/\/*$/, "/")}${path}?${new URLSearchParams({token: this.token, ...query})}`
  }

  connect() {
    const socket = (this.socket = new WebSocket(this.address("ws", {viewer: this.id}).replace(/^http/, "ws")))
    const pieces = []
    socket.binaryType = "arraybuffer"
    socket.onopen = () => this.greet()
    socket.onclose = () => this.reconnect()
    socket.onmessage = ({data}) => {
      this.expectMore()
      if (!data.byteLength) return
      pieces.push(new Uint8Array(data, 1))
      const isLast = new Uint8Array(data)[0]
      if (isLast) this.unpack(pieces.splice(0))
    }
    this.expectMore()
  }

  expectMore() {
    clearTimeout(this.timer)
    this.timer = setTimeout(() => this.reconnect(), DEAD_AFTER_MS)
  }

  reconnect() {
    Object.assign(this.socket, {onopen: null, onclose: null, onmessage: null}).close()
    clearTimeout(this.timer)
    this.lostAt ??= new Date()
    this.timer = setTimeout(
      () => this.connect(),
      Math.min(RETRY_MS + (Date.now() - this.lostAt) / 10, LONGEST_RETRY_MS),
    )
    this.suspend(`The connection to gpuviz was lost at ${this.lostAt.toLocaleTimeString()}. Reconnecting …`)
  }

  unpack(pieces) {
    const whole = new Uint8Array(pieces.reduce((size, piece) => size + piece.length, 0))
    pieces.reduce((at, piece) => (whole.set(piece, at), at + piece.length), 0)
    const headEnd = 4 + new DataView(whole.buffer).getUint32(0, true)
    const message = JSON.parse(new TextDecoder().decode(whole.subarray(4, headEnd)))
    this.lostAt = null
    if (message.kind === "download") this.download(message)
    else this.receive(message, [new DataView(whole.buffer, headEnd)])
  }

  download({id, name}) {
    if (this.downloads.has(id)) return
    this.downloads.add(id)
    Object.assign(document.createElement("a"), {href: this.address(`exports/${id}`), download: name}).click()
  }

  send(data) {
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify(data))
  }

  sendGreeting(hello) {
    this.send(hello)
  }
}

const place = document.querySelector(".gpuviz")
new DashboardView(place, place.dataset.token).connect()
