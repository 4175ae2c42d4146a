"""Refuse other origins' pages and clients without the key, before a request reaches a route."""

import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from eagle.serve.errors import ApiError
from eagle.utils.ports import is_loopback


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, host: str, public: Collection[str]) -> None:
        """The `public` paths need no key."""
        self._app, self._key, self._public = app, key, public
        self._is_local = is_loopback(host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope) if scope["type"] == "http" else None
        await (error.response if error else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        # A page may point a name of its own at 127.0.0.1, and would then count as the same origin.
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._is_local and not is_loopback(name):
            return ApiError(403, "this server answers only at localhost; see --host")
        if origin is not None and origin.partition("://")[2] != host:
            return ApiError(403, "pages from other origins may not call this server")
        if self._key and scope["path"] not in self._public:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(token.strip(" ").encode("latin-1"), self._key.encode())
            if scheme.lower() != "bearer" or not matches:
                fault = "the API key is wrong" if token else "send the API key as a bearer token"
                return ApiError(401, fault, code="invalid_api_key")
        return None
