"""Errors in OpenAI's shape. A plain `Error` is the request's fault: status 400."""

import re
from http import HTTPStatus
from typing import Any

from nybble._native import Error

_FIELD = re.compile(r"([a-z_]+)[\w.\[\]]*: ")


class HttpError(Error):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Error) -> int:
    return error.status if isinstance(error, HttpError) else 400


def error_body(error: Error) -> dict[str, Any]:
    status, field = status_of(error), _FIELD.match(str(error))
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    param = field[1] if field else None
    return {"error": {"message": str(error), "type": kind, "param": param, "code": status}}
