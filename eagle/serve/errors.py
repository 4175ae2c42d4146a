"""An error that a client gets in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An HTTP error. `param` names the request's field at fault, and `code` is OpenAI's code."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": str(self),
            "type": _TYPE_BY_STATUS.get(self.status, default_type),
            "param": self.param,
            "code": self.code,
        }
        return {"error": error}

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS_BY_STATUS.get(self.status))
