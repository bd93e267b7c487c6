"""Errors in the OpenAI API's shape. A client's mistake gets a 4xx, because SDKs retry a 5xx."""

import json
import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from soar.runtime.async_llm import EngineDeadError
from soar.runtime.errors import SoarError, TooManyTokensError

logger = logging.getLogger("soar")

MAX_MESSAGE = 600  # a message may quote a value, which may be huge
TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error with its HTTP status, and the `param` and `code` of OpenAI's error object."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Converts any error. It logs an unexpected one, so that the cause is there before the client looks."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, TooManyTokensError):  # clients shorten a chat when they see OpenAI's code or words
            limit = f"This model's maximum context length is {error.context} tokens, the reply included"
            message = f"{limit}, and the prompt has {error.tokens} tokens. Shorten it."
            return cls(400, message, None, "context_length_exceeded")
        if isinstance(error, SoarError | EngineDeadError):
            return cls(400 if isinstance(error, SoarError) else 503, str(error))
        logger.error("A request has failed.", exc_info=error)
        return cls(500, "The server failed on this request. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        message, kind = str(self), TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {
                "message": message if len(message) <= MAX_MESSAGE else f"{message[:MAX_MESSAGE]}...",
                "type": kind if self.status < 500 else "server_error",
                "param": self.param,
                "code": self.code,
            }
        }


def to_json(value: Any) -> str:
    """Returns JSON in ASCII: a client may split lines at U+2028, and an error may quote a lone surrogate."""
    return json.dumps(value, separators=(",", ":"))


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def error_events(error: Exception) -> str:
    """Returns the last events of a stream that has failed."""
    return f"data: {to_json(ApiError.of(error).body())}\n\ndata: [DONE]\n\n"


def error_response(error: Exception) -> Response:
    known = ApiError.of(error)
    response = json_response(known.body(), known.status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response
