"""A config on its way out of the tuner and into a program."""

from collections.abc import Mapping
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, show
from aiotune.space.space import require_config
from aiotune.tasks.c.builder import macros
from aiotune.tasks.task import KnobTask


def require_valid_config(task: KnobTask, given: Mapping[str, Any]) -> Config:
    config = require_config(task.space, given, f"{task.name}: the config")
    if not task.admits(config):
        raise InputError(f"{task.name}: {show(config)} is not in its space.")
    return config


def c_header(task: str, config: Config) -> str:
    # No guard: a macro may be defined again as it was, and two configs in one file should clash.
    title = "".join(one if one.isalnum() or one in " _-.,:<>()" else "_" for one in task)
    lines = [f"/* {title}, as tuned by aiotune. */"]
    for knob, value in config.items():
        for name, text in macros({knob: value}):
            if not name.isidentifier() or not text.isprintable() or text.rstrip().endswith("\\"):
                raise InputError(f"{task}: {knob}={value!r} cannot be written as a #define.")
            lines.append(f"#define {name} {text}".rstrip())
    return "\n".join([*lines, ""])
