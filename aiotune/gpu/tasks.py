"""`matmul`, `conv2d` and `winograd`, which make a template and a list of shapes into a task."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import Config
from aiotune.gpu import arguments, shapes, templates
from aiotune.space.expression import Expression
from aiotune.space.space import Space
from aiotune.tasks.device.task import CudaKernel, DeviceKernel, OpenCLKernel

Shapes = Iterable[Mapping[str, Any]]
Narrowing = Mapping[str, Iterable[int]] | None

_WINOGRAD_RTOL = 1e-3  # The transforms of F(4x4, 3x3) lose about a digit and a half.
_OWN_KEYWORDS = "args", "reference", "workload"


def matmul(
    workloads: Shapes, *, api: str = "cuda", space: Narrowing = None, **options: Any
) -> DeviceKernel:
    """A task for the product of row-major matrices, of `m` by `k` and `k` by `n`.

    `api` is `"cuda"` or `"opencl"`. `space` narrows the knobs that it names. Other keywords, such
    as `name`, `weight` and `device`, are those of `CudaKernel`.
    """
    own = {
        "workloads": shapes.read_matmuls(options.get("name") or "matmul", workloads),
        "args": arguments.matmul_args,
        "reference": arguments.matmul_reference,
        "flops": "2 * m * n * k",
    }
    return _task("matmul", templates.matmul(), api, space, own, options)


def conv2d(
    workloads: Shapes, *, api: str = "cuda", space: Narrowing = None, **options: Any
) -> DeviceKernel:
    """A task for the convolution of NHWC images, as an implicit GEMM. Keywords are as in `matmul`.

    A shape has `height`, `width`, `channels` and `filters`, and may have `batch` (1), `groups` (1),
    `size` (3), `stride` (1), `padding` (0) and `dilation` (1). The last four may be pairs.
    """
    own = _convolution(options.get("name") or "conv2d", workloads, for_winograd=False)
    template = templates.conv2d(shapes.convolution_terms(own["workloads"][0]))
    return _task("conv2d", template, api, space, own, options)


def winograd(
    workloads: Shapes, *, api: str = "cuda", space: Narrowing = None, **options: Any
) -> DeviceKernel:
    """As `conv2d`, by Winograd's algorithm, for shapes of size 3 with no stride or dilation."""
    own = _convolution(options.get("name") or "winograd", workloads, for_winograd=True)
    template = templates.winograd(shapes.convolution_terms(own["workloads"][0]))
    return _task("winograd", template, api, space, own | {"rtol": _WINOGRAD_RTOL}, options)


class _TemplateKernel(DeviceKernel):
    _template: templates.KernelTemplate

    def header(self, config: Mapping[str, Any]) -> str:
        """The whole kernel for `config`, ready to compile, with how to launch it."""
        macros, template = super().header(config), self._template
        threads = Expression(template.threads)(config)
        shared = 4 * Expression(template.shared_floats)(config)
        return (
            f"{macros}\n/* Launch {template.blocks}\n * blocks of {threads} threads, in one "
            f"dimension; in CUDA, with {shared} bytes of dynamic shared memory.\n * Arrays must be "
            f"aligned to 16 bytes. If SPLIT_K > 1, `workspace` holds {templates.WORKSPACE_FLOATS} "
            f"floats and\n * `counters` {templates.COUNTERS} ints, which start as zeros; launches "
            f"that overlap each need their own. */\n\n{template.source}"
        )


class CudaTemplate(_TemplateKernel, CudaKernel):
    """A `CudaKernel` whose source is a template's."""


class OpenCLTemplate(_TemplateKernel, OpenCLKernel):
    """An `OpenCLKernel` whose source is a template's."""


def _convolution(name: str, workloads: Shapes, *, for_winograd: bool) -> dict[str, Any]:
    return {
        "workloads": shapes.read_convolutions(name, workloads, for_winograd=for_winograd),
        "args": arguments.convolution_args,
        "reference": arguments.convolution_reference,
        "flops": _direct_flops,
    }


def _direct_flops(**workload: Any) -> int:
    """Winograd is counted like the direct algorithm, so that their FLOP/s can be compared."""
    conv = shapes.Convolution.of(workload)
    return 2 * math.prod(conv.output) * math.prod(conv.weights[:3])


def _task(
    function: str,
    template: templates.KernelTemplate,
    api: str,
    narrowing: Narrowing,
    own: Mapping[str, Any],
    options: Mapping[str, Any],
) -> DeviceKernel:
    name = options.get("name") or function
    if api not in ("cuda", "opencl"):
        raise InputError(f"{name}: api is 'cuda' or 'opencl', not {api!r}.")
    if taken := [word for word in _OWN_KEYWORDS if word in options]:
        raise InputError(f"{name}: a template takes no {taken[0]}=, only a list of shapes.")
    knobs = _narrow(name, template.knobs(api), narrowing)

    def default(**workload: Any) -> Config | None:
        return template.default(api, knobs, workload)

    kernel = template.source, function, Space(knobs, template.constraints(api))
    options = {"default": default, **own, **options}
    task: _TemplateKernel
    if api == "cuda":
        shared = f"4 * {template.shared_floats}"
        task = CudaTemplate(
            *kernel, grid=template.blocks, block=template.threads, shared_memory=shared, **options
        )
    else:
        items = f"{template.blocks} * {template.threads}"
        task = OpenCLTemplate(*kernel, global_size=items, local_size=template.threads, **options)
    task._template = template
    return task


def _narrow(name: str, knobs: templates.Knobs, narrowing: Narrowing) -> templates.Knobs:
    """Only the template's own values are taken, since the source relies on them."""
    if not isinstance(narrowing, Mapping | None):
        raise InputError(f"{name}: space must be a dict such as {{'SPLIT_K': [1]}}.")
    narrowed = dict(knobs)
    for knob, given in Space(narrowing).knobs.items() if narrowing else ():
        if knob not in knobs:
            hint = did_you_mean(knob, knobs) or f" It has {', '.join(knobs)}."
            raise InputError(f"{name}: the template has no knob {knob!r}.{hint}")
        narrowed[knob] = [value for value in knobs[knob] if value in given]
        if len(narrowed[knob]) < given.size:
            raise InputError(f"{name}: {knob} can only take values from {knobs[knob]}.")
    return narrowed
