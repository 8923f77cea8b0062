"""What `triton.autotune` does around a launch: its configs' hooks and values, and their pruning."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.decorator.config_list import arguments_of, configs_of, hook_of
from aiotune.process import triton_kernels

_PRUNING_KEYS = ("early_config_prune", "perf_model", "top_k")
_NOT_NEEDED = {
    "pre_hook": "each candidate gets fresh copies of the arguments. A Config's own hook is called",
    "post_hook": "each candidate gets fresh copies of the arguments",
    "cache_results": "records= names a folder in which winners are kept",
    **dict.fromkeys(
        ("warmup", "rep", "do_bench", "use_cuda_graph"),
        "kernels are timed by device events, and timing= says how often",
    ),
}


def refuse_unneeded(options: Mapping[str, Any]) -> None:
    """Say what takes the place of an option of `triton.autotune` that has no meaning here."""
    for name, reason in _NOT_NEEDED.items():
        if name in options:
            raise InputError(f"Remove {name}= from autotune: {reason}.")


def computed_arguments(kernel: Any) -> set[str]:
    """The arguments that `triton.heuristics` supplies, and so no caller does."""
    names: set[str] = set()
    while triton_kernels.is_kernel(kernel):
        names.update(getattr(kernel, "values", ()))
        kernel = kernel.fn
    return names


def with_listed_configs(kernel: Any, listed: Sequence[Any]) -> Any:
    """The kernel itself, unless an item of the list is more than its JSON form."""
    pairs = list(zip(configs_of(listed), listed, strict=True))
    if all(hook_of(item) is None and arguments_of(item) == config for config, item in pairs):
        return kernel
    return ListedKernel(kernel, [*pairs[0][0]], {canonical(c): item for c, item in pairs})


@dataclass
class ListedKernel:
    """Launches a kernel with the listed item that a config stands for, after that item's hook."""

    fn: Any
    knobs: Sequence[str]
    items: Mapping[str, Any]
    """By the canonical text of their configs."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *args, **keywords: self.run(*args, grid=grid, warmup=False, **keywords)

    def run(self, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        config = {knob: keywords.pop(knob) for knob in self.knobs if knob in keywords}
        if (item := self.items.get(canonical(config))) is None:
            raise InputError(
                f"({show(config)}) is not among the kernel's configs. Those have hooks or special "
                "values, so a caller cannot set a knob alone."
            )
        keywords |= arguments_of(item)
        if (hook := hook_of(item)) is not None:
            hook(dict(zip(self.fn.arg_names, args, strict=False)) | keywords)
        return self.fn.run(*args, grid=grid, warmup=warmup, **keywords)


@dataclass(frozen=True)
class Pruner:
    """Applies `prune_configs_by`, whose functions take what Triton would give them."""

    listed: Sequence[Any]
    early_config_prune: Callable[..., Sequence[Any]] | None = None
    perf_model: Callable[..., float] | None = None
    top_k: float = 1.0

    @classmethod
    def of(cls, given: Any, listed: Any) -> "Pruner":
        if not isinstance(listed, list | tuple) or not isinstance(given, Mapping):
            raise InputError("prune_configs_by must be a dict, and needs a list of configs.")
        for word in given:
            if word not in _PRUNING_KEYS:
                advice = did_you_mean(word, _PRUNING_KEYS)
                raise InputError(f"prune_configs_by has an unknown key, {word!r}.{advice}")
        return cls(listed, **{word: value for word, value in given.items() if value is not None})

    def kept(self, positional: dict[str, Any], keywords: dict[str, Any], grid: Any) -> list[Config]:
        """The configs that are worth trying for a launch with these arguments."""
        kept, keywords = list(self.listed), keywords | {"grid": grid, "warmup": False}
        if self.early_config_prune is not None:
            kept = list(self.early_config_prune(kept, positional, **keywords))
        if (model := self.perf_model) is not None:
            is_share = isinstance(self.top_k, float) and self.top_k <= 1
            count = max(1, int(len(kept) * self.top_k if is_share else self.top_k))
            kept.sort(key=lambda item: model(**positional, **keywords, **arguments_of(item)))
            del kept[count:]
        if not kept:
            raise InputError("early_config_prune returned no config.")
        configs = configs_of([*self.listed, *kept])  # Together, so that all have the same knobs.
        known, own = {*map(canonical, configs[: len(self.listed)])}, configs[len(self.listed) :]
        if new := [config for config in own if canonical(config) not in known]:
            raise InputError(f"early_config_prune returned ({show(new[0])}), which is not listed.")
        return own
