"""A TCP proxy on loopback, in front of a test's own server. It is slow, and can be cut, like a user's tunnel."""

import asyncio
import contextlib
import threading
import time


class Proxy:
    """All that passes, either way, arrives `delay` seconds later, and at `rate` bytes a second at most."""

    def __init__(self, port, delay=0, rate=float("inf")):
        self._port, self._delay, self._rate = port, delay, rate
        self._connections, self._stalled, self._is_cut = set(), set(), False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        listening = asyncio.start_server(self._serve, "127.0.0.1", 0)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._server.close)
        self._drop_connections()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def through(self, url):
        return url.replace(f"http://127.0.0.1:{self._port}", self.url)

    @contextlib.contextmanager
    def cut(self):
        """Close every connection, with whatever is on its way, and each new one until the block ends."""
        self._is_cut = True
        self._drop_connections()
        yield
        self._is_cut = False

    def stall(self):
        """The present connections stay open, but carry nothing more, as after a laptop has slept."""
        self._stalled = set(self._connections)

    def _drop_connections(self):
        async def drop():
            for connection in (connections := list(self._connections)):
                connection.cancel()
            await asyncio.gather(*connections, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(drop(), self._loop).result()

    async def _serve(self, reader, writer):
        self._connections.add(connection := asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError, ExceptionGroup), contextlib.ExitStack() as stack:
            stack.callback(self._connections.discard, connection)
            stack.callback(writer.transport.abort)
            if self._is_cut:
                return
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._port)
            stack.callback(server_writer.transport.abort)
            async with asyncio.TaskGroup() as tasks:
                for source, target in ((reader, server_writer), (server_reader, writer)):
                    tasks.create_task(self._take(source, under_way := asyncio.Queue()))
                    tasks.create_task(self._deliver(under_way, target, connection))

    async def _take(self, source, under_way):
        while data := await source.read(1 << 14):
            under_way.put_nowait((time.monotonic() + self._delay, data))
        under_way.put_nowait(None)

    async def _deliver(self, under_way, target, connection):
        while item := await under_way.get():
            due, data = item
            await asyncio.sleep(max(due - time.monotonic(), 0) + len(data) / self._rate)
            if connection not in self._stalled:
                target.write(data)
                await target.drain()
        if connection not in self._stalled:
            target.write_eof()
