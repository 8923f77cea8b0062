"""The names under which fingerprints know aiotune's own classes and functions.

Records made by version 0.1 hold digests of each class's module and name. This table keeps those
names, so that a class can move or be renamed without outdating anybody's records. Never edit a
value. After a rename, change only the key, which is the definition's `__qualname__` today.

An instance is also hashed by its attributes, so their names and order are just as fixed for the
private classes here. tests/compatibility holds the digests.
"""

_PUBLIC = {
    "engine.engine": "Engine",
    "engine.events": "Event Notice RaceFinished RaceStarted RunFinished RunStarted TrialFinished",
    "engine.own_strategy": "Strategy",
    "engine.result": "Result TaskResult",
    "engine.run": "Run",
    "errors": "AiotuneError EngineBusy InputError InvalidConfig TuningError",
    "models.compile": "CompileReport compile_model",
    "models.extract": "extract_tasks",
    "models.model": "Model load",
    "models.task": "TVMKernel",
    "models.templates.template": "Template",
    "records.best": "Best Winner",
    "replay.task": "Replay",
    "runners.dask.runner": "DaskRunner",
    "space.conditional": "when",
    "space.knobs": "divisors permutation pow2 split",
    "space.space": "Space",
    "tasks.ckernel": "CKernel",
    "tasks.command": "Command",
    "tasks.cuda": "CudaKernel",
    "tasks.function": "Function",
    "tasks.objective": "Objective",
    "tasks.opencl": "OpenCLKernel",
    "tasks.task": "Task",
    "timing": "Timing",
    "trial": "Status Trial",
    "tuning": "tune",
    "web.app": "create_app",
    "worker.markers": "inout out",
}

RELEASED_NAMES = {name: (home, name) for home, names in _PUBLIC.items() for name in names.split()}
RELEASED_NAMES |= {
    # Spaces.
    "Activation": ("space.activation", "Activation"),
    "_ActiveExactlyWhen": ("space.activation", "_ActiveExactlyWhen"),
    "Call": ("space.constraint", "Call"),
    "Conditional": ("space.conditional", "Conditional"),
    "Constraint": ("space.constraint", "Constraint"),
    "Expression": ("space.expression", "Expression"),
    "Formula": ("space.formula", "Formula"),
    "Listed": ("space.knobs", "Listed"),
    "Permutation": ("space.knobs", "Permutation"),
    "Split": ("space.knobs", "Split"),
    "Stepped": ("space.knobs", "Stepped"),
    # Arguments, from Python and from task files.
    "InOut": ("worker.markers", "InOut"),
    "Out": ("worker.markers", "Out"),
    "Scratch": ("worker.markers", "Scratch"),
    "ArgumentSpec": ("taskfiles.arguments", "Arguments"),
    "ArraySpec": ("taskfiles.arguments", "Array"),
    "ArrayExpression": ("taskfiles.arguments", "ArrayExpression"),
    "ReferenceSpec": ("taskfiles.arguments", "Reference"),
    "Uniform": ("taskfiles.arguments", "Uniform"),
    # Triton kernels.
    "_revive": ("tasks.triton_kernels", "_revive"),
    # Launches on a device.
    "LaunchGeometry": ("worker.devices.launch", "Geometry"),
    "Sizes": ("worker.devices.launch", "Sizes"),
}


def released_name(qualname: str) -> tuple[str, str]:
    """The module and name to hash. A definition that is not listed counts by its name alone."""
    owner, dot, member = qualname.partition(".")
    if owner not in RELEASED_NAMES:
        return "aiotune", qualname
    home, name = RELEASED_NAMES[owner]
    return f"aiotune.{home}", f"{name}{dot}{member}"
