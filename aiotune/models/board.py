"""A board or a phone, behind TVM's RPC tracker."""

import re
from dataclasses import dataclass
from typing import Any, Self

from aiotune.core.errors import InputError

_USUAL_PORT = 9190
_ADDRESS = re.compile(r"([\w.-]+)(?::([0-9]{1,5}))?", re.ASCII)


@dataclass(frozen=True)
class Board:
    host: str
    port: int
    key: str
    """What its server has registered as."""
    compiler: str | None
    """Links for it."""

    @classmethod
    def of(cls, tracker: Any, key: Any, compiler: str | None) -> Self | None:
        if tracker is None and key is None:
            if compiler is not None:
                raise InputError("Candidates are cross-compiled only for a board: give --rpc-key.")
            return None
        if tracker is None or key is None:
            raise InputError("Give both --rpc-tracker and --rpc-key (rpc_tracker= and rpc_key=).")
        match = _ADDRESS.fullmatch(tracker.strip()) if isinstance(tracker, str) else None
        if match is None or not 0 < int(match[2] or _USUAL_PORT) < 65536:
            raise InputError(f"The tracker is written as HOST:PORT, not {tracker!r}.")
        if not isinstance(key, str) or not re.fullmatch(r"[^\s:]+", key):
            raise InputError(f"An RPC key is one word with no colon, not {key!r}.")
        return cls(match[1], int(match[2] or _USUAL_PORT), key, compiler)

    @property
    def name(self) -> str:
        return f"{self.key}, over RPC"

    @property
    def tracker(self) -> str:
        return f"the RPC tracker at {self.host}:{self.port}"
