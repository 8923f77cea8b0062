"""Compiles an OpenCL or CUDA candidate in a build worker, if the device can launch it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotune.core.advice import ORIGIN, Origin
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.tasks.device.backend import Artifact, Compiler, Program, TranslationUnit
from aiotune.tasks.device.device import Device
from aiotune.tasks.device.launch import LaunchGeometry
from aiotune.tasks.device.parameters import Argument


@dataclass
class DeviceBuilder:
    unit: TranslationUnit
    geometry: LaunchGeometry
    device: Device
    origin: Origin = "python"

    def open(self) -> None:
        self._compiler: Compiler
        if self.device.api == "cuda":
            from aiotune.tasks.device.cuda_compiler import CudaCompiler

            self._compiler = CudaCompiler(self.unit, self.device)
        else:
            from aiotune.tasks.device.opencl import OpenCLCompiler

            self._compiler = OpenCLCompiler(self.unit, self.device)

    def build(
        self, config: Config, arg_types: Sequence[Argument], folder: str, other: str | None = None
    ) -> dict[str, Any]:
        """`other` is this config's artifact for another workload, whose code may do here too."""
        ORIGIN.set(self.origin)
        path, compiling = Path(folder, "kernel"), False
        try:
            launch = self.geometry.launch(config)
            launch.require_fit(self.device)
            earlier = None if other is None else Artifact.read(other)
            program: Program
            if earlier is not None and self._compiler.can_rebind(earlier, launch):
                program = earlier
            else:
                compiling = True
                program, compiling = self._compiler.compile(config), False
            digest = self._compiler.bind(program, launch, arg_types).save(path)
        except Failure as failure:
            return {"status": failure.status, "error": str(failure), "compile_failed": compiling}
        except OSError as error:
            return {"status": Status.BUILD_ERROR, "error": f"cannot keep the kernel: {error}"}
        built = {"status": Status.OK, "artifact": str(path), "digest": digest}
        return built | {"precompile": self.device.compiles_at_launch and program is not earlier}

    def precompile(self, arg_types: Sequence[Argument]) -> dict[str, Any]:
        """Have the driver finish the latest build here, beside other builds."""
        return {"status": Status.OK, "replace_worker": not self._compiler.precompile(arg_types)}
