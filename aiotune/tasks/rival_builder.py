"""The builder of a task that has rival implementations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.kernel_source import IMPLEMENTATION, own_knobs


@dataclass
class RivalBuilder:
    """Hands each config to the builder of its implementation."""

    builders: Mapping[str, Any]

    def open(self) -> None:
        for builder in self.builders.values():
            builder.open()

    def build(self, config: Config, *arguments: Any) -> Any:
        builder = self._latest = self.builders[config[IMPLEMENTATION]]
        return builder.build(own_knobs(config), *arguments)

    def precompile(self, arg_types: Any) -> Any:
        return self._latest.precompile(arg_types)

    def command_to_repeat(self, config: Config, *arguments: Any) -> Any:
        builder = self.builders[config[IMPLEMENTATION]]
        return builder.command_to_repeat(own_knobs(config), *arguments)
