"""Makes a space from a list of configs, such as `triton.autotune` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical, to_json
from aiotune.space.space import Space, as_space


def as_space_or_list(given: Any) -> Space:
    """A list gives the space of exactly its configs. Anything else is taken as a space."""
    if not isinstance(given, list | tuple):
        return as_space(given)
    if not given:
        raise InputError("The list of configs is empty.")
    configs = [_as_config(item, f"configs[{index}]") for index, item in enumerate(given)]
    names = dict.fromkeys(name for config in configs for name in config)
    for index, config in enumerate(configs):
        # Triton leaves out the options that are None, such as `maxnreg`.
        config |= {name: None for name in names if name not in config and _is_option(given, name)}
        if missing := [name for name in names if name not in config]:
            raise InputError(f"configs[{index}] gives no value for {', '.join(missing)}.")
    knobs = {name: [*{canonical(c[name]): c[name] for c in configs}.values()] for name in names}
    return Space(knobs, where=[IsListed(frozenset(map(canonical, configs)))])


@dataclass(frozen=True)
class IsListed:
    configs: frozenset[str]

    def __call__(self, **config: Any) -> bool:
        return canonical(config) in self.configs


def _is_option(given: Sequence[Any], name: str) -> bool:
    return all(not isinstance(item, Mapping) and hasattr(item, name) for item in given)


def _as_config(item: Any, what: str) -> Config:
    if getattr(item, "pre_hook", None) is not None:
        raise InputError(
            f"{what} has a pre_hook, which a config cannot hold. Decorate a function that calls "
            "the hook and launches the kernel."
        )
    values = item.all_kwargs() if hasattr(item, "all_kwargs") else item
    if not isinstance(values, Mapping):
        raise InputError(f"{what} must be a dict or a triton.Config, not {item!r}.")
    config: Config = to_json(values, what)
    return config
