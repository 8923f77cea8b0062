"""The build worker's object: compiles one OpenCL or CUDA candidate, if the device can launch it."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.tasks.c.builder import macros
from aiotune.tasks.device.device import Device, part_of
from aiotune.tasks.device.launch import LaunchGeometry
from aiotune.tasks.device.parameters import Argument

_UNROLL = re.compile(
    rb"^[ \t]*#[ \t]*pragma[ \t]+unroll[ \t]+(\w+)(?=[ \t]*(?:$|/[/*]))", re.MULTILINE
)


@dataclass(frozen=True)
class TranslationUnit:
    """A task's source, as it was when tuning began, and how to compile it."""

    text: bytes
    path: Path | None
    function: str
    flags: Sequence[str]
    constants: Mapping[str, int | None]
    """Names in CUDA's constant memory, and the places in args of those that come from there."""

    @property
    def folder(self) -> str:
        """Where its headers are looked for."""
        return str(self.path.parent) if self.path else os.getcwd()

    def text_for(self, config: Config) -> bytes:
        """Knobs are defined here and not by -D, as drivers split their options at spaces."""
        defined = [
            f"#define {name} {' '.join(text.splitlines())}\n" for name, text in macros(config)
        ]
        name = json.dumps(str(self.path or "source"), ensure_ascii=False)
        text = _UNROLL.sub(lambda pragma: _unroll(pragma, config), self.text)
        return os.fsencode(f"{''.join(defined)}#line 1 {name}\n") + text + b"\n"


def _unroll(pragma: re.Match[bytes], config: Config) -> bytes:
    """Not every compiler expands a macro there. A knob of 0 leaves the loop to the compiler."""
    factor = config.get(pragma[1].decode())
    if type(factor) is not int:
        return pragma[0]
    return b"#pragma unroll %d" % factor if factor else b""


@dataclass
class DeviceBuilder:
    unit: TranslationUnit
    geometry: LaunchGeometry
    device: Device

    def open(self) -> None:
        self._compiler = part_of(self.device.api, "compiler").Compiler(self.unit, self.device)

    def build(self, config: Config, kinds: Sequence[Argument], folder: str) -> dict[str, Any]:
        path = Path(folder, "kernel")
        try:
            launch = self.geometry.launch(config)
            launch.require_fit(self.device)
            digest = self._compiler.compile(config, launch, kinds).save(path)
        except Failure as failure:
            return {"status": failure.status, "error": str(failure)}
        except OSError as error:
            return {"status": Status.BUILD_ERROR, "error": f"cannot keep the kernel: {error}"}
        built = {"status": Status.OK, "artifact": str(path), "digest": digest}
        return built | {"rehearse": self.device.compiles_at_launch}

    def rehearse(self, kinds: Sequence[Argument]) -> dict[str, Any]:
        """Have the driver finish the latest build here, beside other builds."""
        return {"status": Status.OK, "restless": not self._compiler.rehearse(kinds)}
