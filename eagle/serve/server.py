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
_GRACE_SECONDS = 10  # A client that has stopped reading can delay a shutdown by at most this long.


class Server:
    """A running `eagle serve`. Call `listen` and then `run`. Another thread may call `stop`.

    `run` decodes on the thread that calls it, and serves HTTP from a second thread.
    """

    def __init__(self, models: Models, options: ServeOptions, resources: ExitStack) -> None:
        self._socket = resources.enter_context(_bind(options.host, options.port))
        self.service = Service(models, options, resources)
        key = _api_key(options)
        if key is None and not is_loopback(options.host):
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
        self._http = uvicorn.Server(config)
        self._decoding_ended = threading.Event()

        host = f"[{options.host}]" if _is_ipv6(options.host) else options.host
        port = self._socket.getsockname()[1]
        self.url = f"http://{host}:{port}"

    def listen(self) -> None:
        """Warm up, and then let clients connect. They are answered once `run` is called."""
        self.service.warm_up()
        self._socket.listen()

    def run(self) -> None:
        """Answer requests until `stop` is called."""
        thread = threading.Thread(target=self._serve_http, name="http")
        thread.start()
        _log.info("serving %s at %s", self.service.name, self.url)
        try:
            self.service.worker.run()
        finally:
            self._http.should_exit = True
            self._http.force_exit = True
            self._decoding_ended.set()
            thread.join()

    def stop(self) -> None:
        """Abort and log all answers, send each stream its last event, and then end `run`."""
        self.service.worker.stop(then=self._stop_http)

    def _stop_http(self) -> None:
        """Tell uvicorn to stop. Call this only after all answers have ended and are logged.

        uvicorn fails any request that is still open after `_GRACE_SECONDS`, with status 500. Ending
        and logging the answers may take longer than that.
        """
        self._http.should_exit = True

    def _serve_http(self) -> None:
        async def serve() -> None:
            try:
                await self._http.serve([self._socket])
            finally:
                # Jobs send their deltas to this event loop, so it must outlast the decoding.
                self.service.worker.close()
                await asyncio.to_thread(self._decoding_ended.wait)

        asyncio.run(serve())


def serve(options: ServeOptions) -> None:
    """Load the target, and serve it until the process gets SIGINT or SIGTERM."""
    _allow_many_connections()
    with ExitStack() as resources:
        server = Server(Models(options.target), options, resources)
        server.listen()
        with _stopped_by_signals(server):
            server.run()


def _api_key(options: ServeOptions) -> str | None:
    """Return the key that clients must send, or None if they need none."""
    key = options.api_key if options.api_key else os.environ.get(KEY_VARIABLE, "")
    key = key.strip()  # A key from a file often ends in a newline, which a header cannot carry.
    return key if key else None


def _allow_many_connections() -> None:
    """Raise the limit on open files. It is often 1,024, and each waiting request holds a socket."""
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS may refuse.
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


@contextmanager
def _stopped_by_signals(server: Server) -> Iterator[None]:
    """Make SIGINT and SIGTERM stop the server cleanly, while the `with` statement runs."""

    def stop(signal_number: int, frame: object) -> None:
        # A signal may interrupt this thread while it holds the lock that `Server.stop` takes, so
        # another thread makes the call.
        threading.Thread(target=server.stop).start()

    previous_handlers = {}
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        previous_handlers[signal_number] = signal.signal(signal_number, stop)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _is_ipv6(host: str) -> bool:
    return ":" in host


def _bind(host: str, port: int) -> socket.socket:
    """Reserve the port. Call this first, so that a busy port is reported before weights load."""
    family = socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise EagleError(
            f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port"
        ) from None
    return listener
