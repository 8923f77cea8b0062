"""Encodes the service's JSON: answers, error responses, and the lines of stored runs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from aiotune.core.excerpt import shorten
from aiotune.process.gil import yielding_gil

# In ASCII, since a compiler's output or a client's text may hold half a surrogate pair.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_ERRORS_SHOWN, _LONGEST_DETAIL = 3, 1000


class Json(JSONResponse):
    """Bytes are taken to be JSON already, so that a long answer can be encoded in a thread."""

    def render(self, content: Any) -> bytes:
        return content if isinstance(content, bytes) else encode(content)


def encode(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def encode_all(items: Iterable[Any]) -> bytes:
    """Encode a long list in a thread, without keeping the GIL from the loop."""
    return b"[%b]" % b",".join(map(encode, yielding_gil(items)))


def error_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Json:
    return Json({"detail": shorten(detail, _LONGEST_DETAIL)}, status, headers)


def explain(errors: Sequence[Mapping[str, Any]]) -> str:
    """Turn pydantic's validation errors into sentences."""
    sentences = []
    for error in errors[:_ERRORS_SHOWN]:
        field = ".".join(str(step) for step in error["loc"] if step != "body") or "The body"
        unknown = error["type"] == "extra_forbidden"
        sentences.append(f"{field}: {'there is no such field' if unknown else error['msg']}.")
    return " ".join(sentences)
