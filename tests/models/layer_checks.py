"""Compiles small models in this process, with configs drawn at random, and checks every layer."""

import platform
import random

import numpy as np
import tvm_ffi

from aiotune.measure.arg_roles import out
from aiotune.measure.arguments import Arguments
from aiotune.models.codegen import graph, targets, tvm
from aiotune.models.codegen.assembly import Assembly
from aiotune.models.codegen.onnx_import import import_onnx
from aiotune.models.layers import reference
from aiotune.models.runtime.inputs import make_model_inputs
from aiotune.models.runtime.tvm_runtime import use_threads
from aiotune.models.runtime.vm import VirtualMachine
from tests.models import onnx_models

CPUS = [None, "haswell", "x86-64-v2"] if platform.machine() == "x86_64" else [None]


def assemble(path, cpu=None, threads=1, templates=()):
    target = targets.resolve(cpu, threads)
    module, inputs, _ = import_onnx(str(path), {})
    module = graph.simplify(module, tvm.target.Target(target.spec))
    return Assembly(module, target, None, templates, True), inputs


def check_model(path, seed, inputs=None, templates=()):
    """Check with a CPU, a thread count and configs that the seed picks. Returns the assembly."""
    rng = random.Random(seed)
    assembly, tensors = assemble(path, CPUS[seed % len(CPUS)], rng.choice([1, 2, 3]), templates)
    choice = {}
    for digest, catalogue in assembly.catalogues.items():
        name = rng.choice(list(catalogue.algorithms))
        configs = [config for _, config in catalogue.estimates() if config["algorithm"] == name]
        choice[digest] = rng.choice(configs)
        check_layer(assembly, digest, choice[digest])
    inputs = inputs or make_model_inputs(tensors, None)
    vm = VirtualMachine(
        assembly.executable(choice, with_layers=True).jit(), assembly.weights(choice)
    )
    outputs = vm.run(list(inputs.values()), assembly.target.threads)
    onnx_models.assert_matches_onnxruntime(path, inputs, outputs)
    return assembly


def run_with_defaults(path, *inputs):
    assembly, _ = assemble(path)
    choice = {digest: kernel.default for digest, kernel in assembly.kernels.items()}
    vm = VirtualMachine(
        assembly.executable(choice, with_layers=True).jit(), assembly.weights(choice)
    )
    return vm.run(inputs, 1)


def check_layer(assembly, digest, config):
    """Compare with NumPy, between guard zones that spoil a stray read and show a stray write."""
    catalogue, rng = assembly.catalogues[digest], np.random.default_rng(0)
    layer = catalogue.layer
    arrays = [rng.standard_normal(view.span, np.float32) for view in layer.inputs + layer.extras]
    weights = layer.weights and rng.normal(0, layer.terms**-0.5, layer.weights).astype(np.float32)
    wanted = reference.compute(layer, arrays, weights)
    if layer.weights:
        arrays.insert(len(layer.inputs), catalogue.pack(config, weights))
    arguments = Arguments([*arrays, out(wanted.shape, np.float32)], row_major=True)
    arguments.reset([12345.0])
    use_threads(assembly.target.threads)
    assembly.layer(digest, config)[f"layer_{digest}"](*map(tvm_ffi.from_dlpack, arguments.values))
    arguments.check_writes()
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(
        arguments.outputs()[0], wanted, rtol=1e-3, atol=3e-5 * scale, err_msg=f"{layer} {config}"
    )


def kinds(assembly):
    """The kernels' names, each as often as it is called."""
    kernels = assembly.kernels.values()
    return sorted(kernel.operators for kernel in kernels for _ in range(kernel.calls))
