"""OpenAI's form of an error."""

from aiohttp import web

from inferlane_gateway.protocols.oip.guard import json_response
from inferlane_schemas.errors import TOO_LARGE, UNKNOWN_MODEL

# The code for a body beyond `max_request_mb`. It is a 413, whereas text beyond a model's limit is a 400.
BODY_TOO_LARGE = "request_too_large"


def error_response(status: int, code: str, message: str) -> web.Response:
    if code == TOO_LARGE:
        status = 400
    elif code == UNKNOWN_MODEL:
        code = "model_not_found"
    elif status == 401:
        code = "invalid_api_key"
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    error = {"message": message, "type": kind, "param": None, "code": code or None}
    return json_response({"error": error}, status)
