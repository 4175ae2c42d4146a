"""Refuse cross-origin requests, and requests without the API key, before they reach a route."""

import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from eagle.serve.errors import ApiError
from eagle.utils.ports import is_loopback


class Guard:
    """The middleware that controls access. The paths in `public_paths` need no API key."""

    def __init__(
        self, app: ASGIApp, key: str | None, host: str, public_paths: Collection[str]
    ) -> None:
        self._app = app
        self._key = key
        self._public_paths = public_paths
        self._listens_on_loopback = is_loopback(host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope) if scope["type"] == "http" else None
        if error is None:
            await self._app(scope, receive, send)
        else:
            await error.response(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        """Return the error with which to refuse a request, or None if the request may pass."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        # A web page may point its own domain at 127.0.0.1 (DNS rebinding). Its requests would then
        # pass the check of the origin below, so a server on localhost also requires the Host header
        # to name localhost.
        if self._listens_on_loopback and not is_loopback(_without_port(host)):
            return ApiError(403, "this server answers only at localhost; see --host")

        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return ApiError(403, "pages from other origins may not call this server")

        if self._key and scope["path"] not in self._public_paths:
            return _key_refusal(headers.get("authorization", ""), self._key)
        return None


def _without_port(host: str) -> str:
    """Return the name or the address in a Host header, such as `localhost:80` or `[::1]:80`."""
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0]


def _key_refusal(authorization: str, key: str) -> ApiError | None:
    """Return an error unless the Authorization header holds `key` as a bearer token."""
    scheme, _, token = authorization.partition(" ")
    # Headers are decoded as Latin-1, so encoding one that way restores the bytes that were sent.
    is_right_key = secrets.compare_digest(token.strip(" ").encode("latin-1"), key.encode())
    if scheme.lower() == "bearer" and is_right_key:
        return None
    message = "the API key is wrong" if token else "send the API key as a bearer token"
    return ApiError(401, message, code="invalid_api_key")
