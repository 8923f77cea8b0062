"""What NVRTC builds. scripts/check_cuda.py runs these with each set of NVIDIA's wheels too."""

import pickle
import runpy
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

import aiotune as at
from aiotune.core.trial import Failure
from aiotune.tasks.device import cuda_toolkit, discovery, parameters
from aiotune.tasks.device.backend import TranslationUnit
from aiotune.tasks.device.cuda_flags import nvrtc_options
from aiotune.tasks.device.device import Device
from tests import kinds
from tests.helpers import ROOT, WINDOWS, write

if not discovery.is_installed("cuda"):
    pytest.skip("needs the cuda extra", allow_module_level=True)

from aiotune.tasks.device import cuda_compiler

KNOWN = [75, 80, 86, 90, 100, 103, 120]
EMPTY = "__global__ void f() {}"


def gpu(architecture=86, **fields):
    limits = 1024, [1024] * 3, [65535] * 3, 48 << 10, 64 << 10, 1 << 20
    return Device("cuda", 0, "G", "CUDA 13.0", "gpu", "here", *limits, architecture, **fields)


def compiler(source, *flags, function="f", device=None):
    unit = TranslationUnit(source.encode(), None, function, flags, {})
    return cuda_compiler.CudaCompiler(unit, device or gpu())


def has_all_headers():
    """With the extra, with an NVRTC that has them inside, or with a toolkit."""
    has_extra = any(metadata.distributions(name="nvidia-cuda-crt"))
    return has_extra or cuda_compiler.version() >= (13, 3) or any(cuda_toolkit._toolkit_headers())


def test_nvrtc_is_of_the_bindings_version_and_is_found_with_no_subprocess(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    assert compiler(f"#include <cuda_runtime.h>\n{EMPTY}").compile({}).code.startswith(b"\x7fELF")
    assert str(cuda_compiler.version()[0]) == metadata.version("cuda-bindings").split(".")[0]


def test_usual_headers_compile_and_the_users_own_come_first():
    write("string.h", "#define MINE 1")
    headers = "cuda_runtime.h cuda.h stdint.h cstdio cmath float.h climits string.h cuda_fp16.h"
    source = "".join(f"#include <{name}>\n" for name in headers.split())
    source += """float twice(float x) { return 2 * x; }
        static_assert(sizeof(std::uint64_t) == 8 && INT_MIN == -2147483648LL && MINE, "");
        static_assert(UINT32_MAX + 1 == 0 && 1 + FLT_EPSILON > 1 && 1 + FLT_EPSILON / 2 == 1, "");
        static_assert(SIZE_MAX == size_t(-1) && LONG_MAX + 1UL == -(unsigned long)LONG_MIN, "");
        __global__ void f(__half *y, int32_t n, uint16_t, uint) {
            uint_fast16_t unused = 0;
            *y = twice(std::sqrt(M_PI * n)) + INFINITY;
        }"""
    source += "" if WINDOWS else "__device__ std::int_fast16_t qualified;"
    dtypes = [parameter.dtype for parameter in compiler(source).compile({}).parameters]
    assert dtypes == [None, "int32", "uint16", "uint32"]


def test_what_nvcc_includes_unasked_is_known_unless_the_source_has_its_own():
    source = "__global__ void f(float *y, uint n, int64_t m) { *y = n < INT_MAX ? INFINITY : m; }"
    assert [p.dtype for p in compiler(source).compile({}).parameters[1:]] == ["uint32", "int64"]
    own = "typedef unsigned char uint;\n__global__ void f(uint) {}"
    assert compiler(own).compile({}).parameters[0].dtype == "uint8"
    with pytest.raises(Failure, match='identifier "unit" is undefined'):
        compiler("__global__ void f(uint, unit) {}").compile({})


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (
            "mma.h",
            """using namespace nvcuda::wmma;
            fragment<accumulator, 16, 16, 16, float> tile;
            fill_fragment(tile, 1.f);
            store_matrix_sync(y, tile, 16, mem_row_major);""",
        ),
        ("cooperative_groups.h", "*y = cooperative_groups::this_thread_block().thread_rank();"),
        (
            "stdint.h cub/warp/warp_reduce.cuh",
            """__shared__ cub::WarpReduce<float>::TempStorage room;
            *y = cub::WarpReduce<float>(room).Sum(y[threadIdx.x]);""",
        ),
        (
            "cmath type_traits limits utility cstdint",
            """static_assert(std::is_same<std::make_signed_t<uint8_t>, std::int8_t>::value);
            *y = std::sqrt(std::move(*y)) + std::numeric_limits<float>::max();""",
        ),
    ],
    ids=["mma", "groups", "cub", "C++"],
)
def test_nvidias_libraries_compile_or_the_error_says_how_to_get_them(headers, body):
    source = "".join(f"#include <{name}>\n" for name in headers.split())
    build = compiler(f"{source}__global__ void f(float *y) {{ {body} }}").compile
    if has_all_headers():
        assert build({}).parameters[0].dtype == "float32"
    else:
        with pytest.raises(Failure, match=r"To install CUDA's headers, run: .*aiotune\[cuda\]"):
            build({})


def test_a_knob_does_not_break_the_toolkits_headers_and_lines_keep_their_numbers():
    source = """#include <cuda_fp16.h> // It has parameters named as the knobs are.
        static_assert(val * a == 6 && !WAY, "not this way");
        __global__ void f(__half *y) { *y = __float2half(val); }"""
    build = compiler(source).compile
    assert build({"val": 2, "a": 3, "WAY": 0}).code
    with pytest.raises(Failure, match=r"source\(2\): error"):
        build({"val": 2, "a": 3, "WAY": 1})


def test_the_example_builds(monkeypatch):
    kinds.use_fake_gpus(monkeypatch)
    (task,) = runpy.run_path(ROOT / "examples/cuda_convolution.py")["tasks"]
    builder = pickle.loads(task.plan().builder.pickled)
    builder.open()
    arguments = [{"bytes": 4, "dtype": "float32"}] * 3 + [parameters.describe(4096, "")] * 2
    for config in (task.default, task.default | {"SHARED": 1, "TX": 2, "TY": 4}):
        assert builder.build(config, arguments, "built").get("error") is None


def test_hopper_gets_its_own_instructions():
    source = '__global__ void f() { asm volatile("wgmma.fence.sync.aligned;"); }'
    assert compiler(source, device=gpu(90)).compile({}).code
    with pytest.raises(Failure, match="wgmma"):
        compiler(source, "-arch=sm_90", device=gpu(90)).compile({})


def test_nvccs_flags_build_and_an_unknown_one_is_named():
    flags = "-O3 -g -m64 -std c++17 -Xptxas -O3,-v -Xcompiler -fopenmp --expt-relaxed-constexpr"
    flags += " -use_fast_math -lineinfo -maxrregcount 64 -D X=3 -gencode arch=compute_80,code=sm_80"
    source = f"static_assert(__CUDA_ARCH__ == 800 && X == 3 && __cplusplus == 201703);\n{EMPTY}"
    assert compiler(source, *flags.split()).compile({}).code
    with pytest.raises(Failure, match="unrecognized option --no-such"):
        compiler(EMPTY, "--no-such").compile({})


@pytest.mark.parametrize(
    ("flags", "capability", "reads_ptx", "target"),
    [
        ("", 86, False, "sm_86"),
        ("", 89, False, "sm_86"),
        ("", 100, False, "sm_100a"),
        ("", 121, False, "sm_120"),
        ("", 130, True, "compute_120"),
        ("-arch=native", 90, False, "sm_90a"),
        ("--gpu-architecture all-major", 75, False, "sm_75"),
        ("-arch sm_100f", 103, False, "sm_100f"),
        ("-arch=sm_80", 90, True, "compute_80"),
        ("-arch=compute_80", 86, True, "compute_80"),
        ("-arch=compute_80", 86, False, "sm_80"),
        ("-arch=compute_80 -code=sm_86", 86, True, "sm_86"),
        (
            "-gencode arch=compute_70,code=sm_70 -gencode=arch=compute_80,code=[sm_80,compute_80] "
            "--generate-code arch=compute_90a,code=sm_90a",
            86,
            False,
            "sm_80",
        ),
    ],
)
def test_the_architecture_is_the_best_that_the_gpu_can_load(flags, capability, reads_ptx, target):
    options = nvrtc_options(flags.split(), gpu(capability, reads_ptx=reads_ptx), KNOWN)
    assert options == [f"--gpu-architecture={target}"]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("-arch=sm_100", "cannot build sm_100 for G"),
        ("-arch=sm_70", "cannot build sm_70 for G"),
        ("-arch=ampere", "cannot build ampere for G"),
        ("-arch=sm_80", "only as PTX, which a driver that is older than NVRTC cannot read"),
    ],
)
def test_an_architecture_that_cannot_run_is_refused(flag, words):
    with pytest.raises(at.InputError, match=words):
        nvrtc_options([flag], gpu(90, reads_ptx=False), KNOWN)


def test_headers_of_nvrtcs_own_version_come_first_and_a_named_toolkit_is_used(monkeypatch):
    wheels = "site/nvidia/cu13/include", "site/nvidia/cuda_runtime/include"
    toolkit = "kit/targets/x86_64-linux/include"
    for folder in (*wheels, f"{toolkit}/cccl"):
        Path(folder).mkdir(parents=True)
    write(f"{toolkit}/cuda_runtime.h", "")
    monkeypatch.setenv("CUDA_PATH", str(Path("kit").absolute()))
    with monkeypatch.context() as patch:
        patch.setattr(cuda_toolkit.sys, "path", ["site"])
        found = [Path(folder) for folder in cuda_toolkit.header_folders(12)]
    assert found == [Path(f).absolute() for f in (wheels[1], toolkit, f"{toolkit}/cccl", wheels[0])]


@pytest.mark.parametrize("way", [kinds.Way.SLOW, kinds.Way.HANG])
def test_the_kernels_that_gpu_tests_take_for_slow_keep_their_loops(way):
    """In the machine code for an H100, a jump has the opcode 0x947 in the low bits of 16 bytes."""

    def jumps(way):
        built = compiler(kinds.CUDA, function="scale<WAY>", device=gpu(90))
        code = built.compile({"WAY": int(way)}).code
        words = (int.from_bytes(code[at : at + 2], "little") for at in range(0, len(code), 16))
        return sum(word & 0xFFF == 0x947 for word in words)

    assert jumps(way) > jumps(kinds.Way.FINE)
