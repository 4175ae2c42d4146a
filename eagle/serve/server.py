"""Run the HTTP server beside the decoding loop, and stop both cleanly."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from eagle.errors import EagleError
from eagle.models.loaded import Models
from eagle.serve.app import make_app
from eagle.serve.options import KEY_VARIABLE, ServeOptions
from eagle.serve.service import Service
from eagle.utils.ports import is_loopback

_log = logging.getLogger(__name__)
_GRACE_SECONDS = 10  # A client that has stopped reading delays the end for no longer than this.


class Server:
    """`run` decodes on the calling thread. HTTP is served by a thread of its own."""

    def __init__(self, models: Models, options: ServeOptions, resources: ExitStack) -> None:
        self._socket = resources.enter_context(_bind(options.host, options.port))
        self.service = Service(models, options, resources)
        # A header cannot carry the newline that a key from a file often ends in.
        key = (options.api_key or os.environ.get(KEY_VARIABLE, "")).strip() or None
        if not (key or is_loopback(options.host)):
            _log.warning(
                "anyone who can reach %s can use this server; give --api-key", options.host
            )
        config = uvicorn.Config(
            make_app(self.service, key),
            log_config=None,
            access_log=False,
            ws="none",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._http, self._has_decoded = uvicorn.Server(config), threading.Event()
        host = f"[{options.host}]" if ":" in options.host else options.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"

    def listen(self) -> None:
        """Warm up, and then let clients connect. They are answered once `run` is called."""
        self.service.warm_up()
        self._socket.listen()

    def run(self) -> None:
        thread = threading.Thread(target=self._serve_http, name="http")
        thread.start()
        _log.info("serving %s at %s", self.service.name, self.url)
        try:
            self.service.worker.run()
        finally:
            self._http.should_exit = self._http.force_exit = True
            self._has_decoded.set()
            thread.join()

    def stop(self) -> None:
        """Every stream gets its last event, and every request its line in the answer file."""
        self.service.worker.stop(then=self._stop_http)

    def _stop_http(self) -> None:
        """Start the grace period, after which uvicorn answers every open request with status 500.

        It must not start while answers are still being ended and logged, which may take longer.
        """
        self._http.should_exit = True

    def _serve_http(self) -> None:
        async def serve() -> None:
            try:
                await self._http.serve([self._socket])
            finally:  # The loop must outlast the last job, which sends its deltas there.
                self.service.worker.close()
                await asyncio.to_thread(self._has_decoded.wait)

        asyncio.run(serve())


def serve(options: ServeOptions) -> None:
    _allow_many_connections()
    with ExitStack() as resources:
        server = Server(Models(options.target), options, resources)
        server.listen()
        with _stopped_by_signals(server):
            server.run()


def _allow_many_connections() -> None:
    """Each waiting request holds a socket, and the usual limit is 1,024 open files."""
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS may refuse.
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def _stopped_by_signals(server: Server) -> Iterator[None]:
    def stop(*_: object) -> None:  # The signal may have come while this thread holds a lock.
        threading.Thread(target=server.stop).start()

    before = {each: signal.signal(each, stop) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def _bind(host: str, port: int) -> socket.socket:
    """A port that is in use is reported before any weights load."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise EagleError(
            f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port"
        ) from None
    return listener
