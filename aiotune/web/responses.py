"""JSON on the wire."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from aiotune.process.gil import yielding_gil

# In ASCII, since a compiler's output or a client's text may hold half a surrogate pair.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

_FAULTS_SHOWN, _LONGEST_DETAIL = 3, 1000


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return (content if isinstance(content, Encoded) else encode(content)).encode()


class Encoded(str):
    """Text that is JSON already."""


def encode_all(items: Iterable[Any]) -> Encoded:
    """For a thread: a long list, without keeping the GIL from the loop."""
    return Encoded(f"[{','.join(map(encode, yielding_gil(items)))}]")


def refusal(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Json:
    return Json({"detail": detail[:_LONGEST_DETAIL]}, status, headers)


def explain(faults: Sequence[Mapping[str, Any]]) -> str:
    """pydantic's errors, as sentences."""
    sentences = []
    for fault in faults[:_FAULTS_SHOWN]:
        place = ".".join(str(step) for step in fault["loc"] if step != "body") or "The body"
        unknown = fault["type"] == "extra_forbidden"
        sentences.append(f"{place}: {'there is no such field' if unknown else fault['msg']}.")
    return " ".join(sentences)
