"""Makes a space from a list of configs, such as `triton.autotune` takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical, to_json
from aiotune.process import triton_kernels
from aiotune.space.space import Space, as_space


def as_space_or_list(given: Any) -> Space:
    """A list gives the space of exactly its configs. Anything else is taken as a space."""
    return space_of(configs_of(given)) if isinstance(given, list | tuple) else as_space(given)


def space_of(configs: Sequence[Config]) -> Space:
    knobs = {
        name: [*{canonical(c[name]): c[name] for c in configs}.values()] for name in configs[0]
    }
    return Space(knobs, where=[IsListed(frozenset(map(canonical, configs)))])


def configs_of(listed: Sequence[Any]) -> list[Config]:
    """The JSON form of each item. All have the same knobs."""
    if not listed:
        raise InputError("The list of configs is empty.")
    configs = [_as_config(item, f"configs[{index}]") for index, item in enumerate(listed)]
    names = dict.fromkeys(name for config in configs for name in config)
    first_with: dict[str, int] = {}
    for index, (config, item) in enumerate(zip(configs, listed, strict=True)):
        missing = [name for name in names if name not in config]
        if missing and isinstance(item, Mapping):
            raise InputError(f"configs[{index}] gives no value for {', '.join(missing)}.")
        config |= dict.fromkeys(missing)  # A `triton.Config` may leave any to its default.
        first = first_with.setdefault(canonical(config), index)
        if hook_of(item) is not hook_of(listed[first]):
            raise InputError(
                f"configs[{first}] and configs[{index}] differ only in their pre_hook, so records "
                "could not tell them apart."
            )
    return configs


def arguments_of(item: Any) -> Any:
    """The keywords that an item adds to a launch."""
    return item.all_kwargs() if hasattr(item, "all_kwargs") else item


def hook_of(item: Any) -> Callable[[dict[str, Any]], object] | None:
    return getattr(item, "pre_hook", None)


@dataclass(frozen=True)
class IsListed:
    configs: frozenset[str]

    def __call__(self, **config: Any) -> bool:
        return canonical(config) in self.configs


def _as_config(item: Any, what: str) -> Config:
    if not isinstance(values := arguments_of(item), Mapping):
        raise InputError(f"{what} must be a dict or a triton.Config, not {item!r}.")
    if not isinstance(item, Mapping):
        values = {name: triton_kernels.spelt(value) for name, value in values.items()}
    config: Config = to_json(values, what)
    return config
