"""What int8 gained and cost a compiled model, kept beside its records for the report.

The files are in a folder of their own, which no reader of records looks into.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from aiotune.core.errors import InputError
from aiotune.core.textfile import read_text, write_text

_FOLDER = "precision"


@dataclass(frozen=True)
class LayerTrade:
    name: str
    precision: str
    activations: str
    """How int8 scales its input, or would: `per row` at run time, or `calibrated`."""
    seconds_saved: float
    """By int8, whether or not it was chosen; with the cost of quantising."""
    error_added: float | None
    """The model's error if only the layers that read this one's input are in int8.

    Errors add up in their squares. It is None if it was not finite, or the input was always zero.
    """


@dataclass(frozen=True)
class MixPoint:
    layers: int
    """How many are in int8."""
    latency: float
    error: float
    is_measured: bool
    """Whether the error is a written library's, and not the sum of its layers'."""


@dataclass(frozen=True)
class TradeOff:
    max_error: float
    error: float
    """The largest relative L2 error of an output, on samples that did not calibrate."""
    latency: float
    float32_latency: float
    is_timed: bool
    """If not, the target cannot run here, and times come from records and estimates."""
    calibrated_on: int
    judged_on: int
    layers: list[LayerTrade]
    mixes: list[MixPoint]

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        layers = [LayerTrade(**layer) for layer in fields["layers"]]
        mixes = [MixPoint(**mix) for mix in fields["mixes"]]
        return dataclasses.replace(cls(**fields), layers=layers, mixes=mixes)

    @property
    def int8_layers(self) -> int:
        return sum(layer.precision == "int8" for layer in self.layers)

    def save(self, records: Path, name: str) -> None:
        text = json.dumps(dataclasses.asdict(self), allow_nan=False)
        write_text(records / _FOLDER / f"{name}.json", [text])


def read_trade_offs(records: Path, warn: Callable[[str], object]) -> dict[str, TradeOff]:
    """By the name of the library."""
    found = {}
    for path in sorted((records / _FOLDER).glob("[!.]*.json")):
        try:
            fields = json.loads(read_text(path), parse_float=_finite, parse_constant=_finite)
            found[path.stem] = TradeOff.of(fields)
        except (InputError, OSError, ValueError, TypeError, KeyError):
            warn(f"{path} is damaged, and was skipped. Compiling the model writes it again.")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
