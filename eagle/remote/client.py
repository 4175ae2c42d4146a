"""Call an OpenAI-compatible server, and try again after temporary failures.

`Client.call` makes one attempt, and sorts its failure into one of three kinds. A `Fault` may be
temporary, so `Client.retrying` waits and tries again. A `Refusal` concerns one request, which the
caller may skip. Any other `ServerError` ends the command.

A request goes only to the server that the user named. No redirect is followed. A server on this
machine is never reached through a proxy, because the proxy would see the API key.
"""

import json
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException
from time import sleep
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

from pydantic import BaseModel, Field, ValidationError

from eagle.errors import ServerError, first_line, require, some_of
from eagle.options import ServerOptions
from eagle.remote.keys import key_for, origin_of
from eagle.utils.ports import is_loopback
from eagle.utils.terminal import printable

T = TypeVar("T")
Reply = TypeVar("Reply", bound=BaseModel)

# These times are in seconds. Each pause is twice the one before, unless the server asks for more.
FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_LONGEST_RETRY_AFTER = 3600.0
# The backoff's exponent stops here, so that it cannot overflow. The pause has reached
# `_LONGEST_PAUSE` long before.
_MAX_DOUBLINGS = 20

_MAX_REPLY_BYTES = 256 * 1024**2
_MAX_ERROR_BYTES = 64 * 1024
_MAX_QUOTED_CHARACTERS = 300

_AUTHENTICATION_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_REFUSAL_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)
_BUSY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

_log = logging.getLogger(__name__)


class Refusal(ServerError):
    """The server says that this one request is wrong."""


class Fault(Exception):
    """One attempt failed, and a later one may succeed.

    `retry_after` is the number of seconds that the server asked its client to wait, if it did.
    """

    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class _Model(BaseModel):
    id: str
    root: str | None = None  # vLLM states here where it loaded the model from.
    max_model_len: int | None = None


class _Models(BaseModel):
    """The reply to /v1/models."""

    data: list[_Model] = Field(min_length=1)


class _NoRedirects(HTTPRedirectHandler):
    """With this handler, urllib raises a redirect as an `HTTPError` and does not follow it."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


class Client:
    """The connection to one server. Several threads may use it at once.

    `default_timeout` is the seconds to wait for a reply, unless --server-timeout is given.
    """

    def __init__(self, options: ServerOptions, default_timeout: float) -> None:
        url = options.server or ""
        origin = origin_of(url, "--server")
        address = urlsplit(url)
        require(
            not (address.username or address.password or address.query),
            "--server must not hold a user, a password or a query; give a key as --api-key",
        )
        self.url = url.rstrip("/").removesuffix("/v1")
        self.timeout = options.server_timeout if options.server_timeout else default_timeout
        self._options = options
        self._key = key_for(origin, options.api_key)

        # An empty mapping turns proxies off. Without one, the environment's proxies are used.
        proxies = ProxyHandler({}) if is_loopback(origin.host) else ProxyHandler()
        self._opener = build_opener(proxies, _NoRedirects)
        self._successes = 0  # This counts the successful attempts of all threads.

    def model(self) -> str:
        """Return the name of the model to ask for: --server-model, or the server's only model."""
        if self._options.server_model:
            return self._options.server_model
        names = [model.id for model in self._listed_models()]
        require(len(names) == 1, f"{self.url} serves {some_of(names)}; choose with --server-model")
        return names[0]

    def context_length(self, model_name: str) -> int | None:
        """Return the most tokens that a model's texts may have on the server, if it states that."""
        return self._entry_of(model_name).max_model_len

    def source_of(self, model_name: str) -> str:
        """Return the folder or the Hub id that the server loaded a model from, or else its name."""
        return self._entry_of(model_name).root or model_name

    def _listed_models(self) -> list[_Model]:
        return self.retrying(lambda: self.call("/v1/models", _Models)).data

    def _entry_of(self, model_name: str) -> _Model:
        """Return what the server states about a model. Of an unlisted one, it states nothing."""
        entries = (model for model in self._listed_models() if model.id == model_name)
        return next(entries, _Model(id=model_name))

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it raises no `Fault`, or until --server-retries are used up."""
        retries = 0
        successes_seen = self._successes
        while True:
            try:
                result = attempt()
            except Fault as fault:
                # A server that limits its rate turns some requests away while it answers others. So
                # if the server asks for a pause, and has meanwhile answered another thread, the
                # count of retries starts again.
                if fault.retry_after is not None and self._successes != successes_seen:
                    retries = 0
                successes_seen = self._successes
                self._pause_after(fault, retries)
                retries += 1
            else:
                self._successes += 1
                return result

    def call(self, path: str, reply_type: type[Reply], body: dict[str, Any] | None = None) -> Reply:
        """Send one request and parse its reply. It is a POST if it has a `body`, or else a GET."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._key:
            request.add_header("Authorization", f"Bearer {self._key}")
        try:
            with self._opener.open(request, timeout=self.timeout) as reply:
                return reply_type.model_validate_json(reply.read(_MAX_REPLY_BYTES))
        except HTTPError as error:
            raise self._error_for(error) from None
        except TimeoutError:
            raise Fault(
                f"did not answer within the --server-timeout of {self.timeout:g} s"
            ) from None
        except (OSError, HTTPException) as error:
            raise Fault(f"cannot be reached ({self._quoted(first_line(error))})") from None
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"])) if problem["loc"] else "body"
            raise Fault(f"gave a reply to {path} with a wrong {field}: {problem['msg']}") from None

    def _pause_after(self, fault: Fault, retries: int) -> None:
        """Wait before the next attempt. Raise a `ServerError` if it is time to give up instead."""
        cause = f"{self.url} {fault}"
        if retries >= self._options.server_retries:
            raise ServerError(f"{cause}, after {retries} retries; run the same command to resume")
        requested_pause = fault.retry_after or 0.0
        if requested_pause > _LONGEST_RETRY_AFTER:
            raise ServerError(
                f"{cause}, and asks for a pause of {requested_pause / 3600:.1f} hours; "
                "run the same command then to resume"
            )
        backoff = min(FIRST_PAUSE * 2 ** min(retries, _MAX_DOUBLINGS), _LONGEST_PAUSE)
        pause = max(backoff, requested_pause)
        _log.warning("%s; trying again in %g s", cause, pause)
        sleep(pause)

    def _error_for(self, error: HTTPError) -> Exception:
        """Sort an HTTP error by its status into a `Fault`, a `Refusal` or a `ServerError`."""
        if 300 <= error.code < 400:
            location = self._quoted(error.headers.get("Location", "another address"))
            return ServerError(
                f"{self.url} redirects to {location}; if you trust that server, give it as --server"
            )

        try:
            text = error.read(_MAX_ERROR_BYTES).decode(errors="replace")
        except (OSError, HTTPException):
            text = ""
        cause = f"answered {error.code}: {self._quoted(text)}"

        if error.code in _AUTHENTICATION_STATUSES:
            key_state = "it did not accept the key" if self._key else "it was sent no key"
            return ServerError(
                f"{self.url} {cause}; {key_state}. Give its key as --api-key, or in EAGLE_API_KEY "
                f"with EAGLE_BASE_URL={self.url}"
            )
        if error.code in _REFUSAL_STATUSES:
            return Refusal(f"{self.url} {cause}")
        if error.code in _BUSY_STATUSES or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return Fault(cause, _seconds_to_wait(error.headers.get("Retry-After", "")))
        return ServerError(f"{self.url} {cause}")

    def _quoted(self, text: str) -> str:
        """Shorten a server's text to one line for a message, and hide the API key in it."""
        if self._key:
            text = text.replace(self._key, "***")
        return printable(" ".join(text.split())[:_MAX_QUOTED_CHARACTERS])


def _seconds_to_wait(retry_after: str) -> float | None:
    """Read a Retry-After header, which holds seconds or a date. Return None for anything else."""
    is_number = retry_after.strip().replace(".", "", 1).isdecimal()
    if is_number:
        return float(retry_after)
    try:
        date = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return None
    if date.tzinfo is None:  # HTTP's dates are in UTC, but one of their forms does not say so.
        date = date.replace(tzinfo=UTC)
    return max((date - datetime.now(UTC)).total_seconds(), 0.0)
