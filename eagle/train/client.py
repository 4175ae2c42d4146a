"""Call an OpenAI-compatible server, and try again after the faults that may pass."""

import json
import logging
import os
import time
from collections.abc import Callable
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from pydantic import BaseModel, Field, ValidationError

from eagle.errors import ServerError, first_line, require, some_of
from eagle.train.options import ServerOptions

T = TypeVar("T")
Reply = TypeVar("Reply", bound=BaseModel)
FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # In seconds. Each pause is twice the one before.
_MOST_BYTES = 256 * 1024**2


class Refusal(ServerError):
    """The server says that this one request is wrong."""


class Fault(Exception):
    """One attempt failed."""


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


class Client:
    def __init__(self, options: ServerOptions, default_timeout: float) -> None:
        self._options, self._timeout = options, options.server_timeout or default_timeout
        address = urlsplit(options.server or "")
        require(
            address.scheme in ("http", "https") and address.hostname,
            "--server must be a URL such as http://127.0.0.1:8000",
        )
        require(
            not (address.username or address.password or address.query),
            "--server must not hold a user, a password or a query; give a key as --api-key",
        )
        self.url = str(options.server).rstrip("/").removesuffix("/v1")
        keys = options.api_key, os.environ.get("EAGLE_API_KEY"), os.environ.get("OPENAI_API_KEY")
        self._key = next(filter(None, keys), "").strip()
        require(self._key.isascii() and self._key.isprintable(), "the API key is not plain ASCII")

    def model(self) -> str:
        """Return the name of the model to ask for."""
        if self._options.server_model:
            return self._options.server_model
        names = [each.id for each in self.retrying(lambda: self.call("/v1/models", _Models)).data]
        require(len(names) == 1, f"{self.url} serves {some_of(names)}; choose with --server-model")
        return names[0]

    def retrying(self, attempt: Callable[[], T]) -> T:
        retries = self._options.server_retries
        for number in range(retries + 1):
            try:
                return attempt()
            except Fault as fault:
                cause = f"{self.url} {fault}"
            if number < retries:
                pause = min(FIRST_PAUSE * 2 ** min(number, 20), _LONGEST_PAUSE)
                logging.getLogger(__name__).warning("%s; trying again in %g s", cause, pause)
                time.sleep(pause)
        raise ServerError(f"{cause}, after {retries} retries; run the same command to resume")

    def call(self, path: str, kind: type[Reply], body: dict[str, Any] | None = None) -> Reply:
        """Make one attempt."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._key:  # A redirect does not get the key.
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urlopen(request, timeout=self._timeout) as reply:
                return kind.model_validate_json(reply.read(_MOST_BYTES))
        except HTTPError as error:
            raise self._error_for(error) from None
        except TimeoutError:
            raise Fault(
                f"did not answer within the --server-timeout of {self._timeout:g} s"
            ) from None
        except (OSError, HTTPException) as error:
            raise Fault(f"cannot be reached ({first_line(error)})") from None
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "its body"
            raise Fault(f"gave a reply to {path} with a wrong {place}: {first['msg']}") from None

    def _error_for(self, error: HTTPError) -> Exception:
        try:
            text = error.read(2**16).decode(errors="replace")
        except (OSError, HTTPException):
            text = ""
        text = text.replace(self._key, "***") if self._key else text  # A server may quote the key.
        cause = f"answered {error.code}: {' '.join(text.split())[:300]}"
        if error.code in (401, 403):
            return ServerError(f"{self.url} {cause}; give its key in EAGLE_API_KEY or as --api-key")
        if error.code in (400, 413, 422):
            return Refusal(f"{self.url} {cause}")
        may_pass = error.code in (408, 429) or error.code >= 500
        return Fault(cause) if may_pass else ServerError(f"{self.url} {cause}")
