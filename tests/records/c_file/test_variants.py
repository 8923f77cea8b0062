import ctypes
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from tests.helpers import WINDOWS
from tests.records.c_file.building import build, compilers, dispatch_of

SOURCE = r"""
#define _GNU_SOURCE
#include <assert.h>
#include <math.h>
#ifndef M_PI
#define M_PI 3
#endif
#include <stdlib.h>
#if quot > 1
#include <string.h>
#endif
#include "local.h"
#include "local.h"
#include <found.h>
#include FLAVOUR

#define PASTE(a, b) a##b
#define NAMED(a, b) PASTE(a, b)
typedef struct node { struct inner { int cell[quot]; } inner; struct node *next; } node;
enum colour { RED = quot, GREEN, BLUE = RED < 2 ? 1 : 0 };
union bits { float real; unsigned whole; };
static const int table[] = {quot, 1}, *entry = table;
int calls, (*hook)(int);
extern double cbrt(double);
static int twice(int);
static int NAMED(pasted, _helper)(void) { return quot; }
static int (*chosen(void))(int) { return twice; }
static __attribute__((noinline)) int twice(int x) { return 2 * x; }
#ifdef __clang__
static int per_compiler(void) { return quot; }
#else
static int only_here(void) { return quot; }
#define per_compiler only_here
#endif

/* #include "commented.h" */
static struct result kernel(real *restrict out, struct scale scale, size_t size, int (*idle)(int)) {
    node first = {{{0}}, NULL};
    struct result result = {sizeof first.inner / sizeof(int), ++calls};
    (void)idle;
    assert(GREEN == RED + 1 && fabs(M_PI - 3.14159) < 1e-4);
    hook = chosen();
#ifdef _OPENMP
#pragma omp parallel for num_threads(2)
#endif
    for (size_t i = 0; i < size; i++)
        out[i] = scale.by * (hook(*entry) + pasted_helper() + per_compiler() + from_local()) + FOUND
            + FROM_FLAGS + flavour() + (int)(cbrt(8.0 * size / size) + 0.5) + shape_1;
    return result;
}
"""
LOCAL = """#pragma once
#include <stddef.h>
typedef double real;
struct scale { float by; };
struct result { long cells, calls; };
static inline int from_local(void) { return quot; }
"""


class Scale(ctypes.Structure):
    _fields_ = [("by", ctypes.c_float)]


class Returned(ctypes.Structure):
    _fields_ = [("cells", ctypes.c_long), ("calls", ctypes.c_long)]


def test_a_real_c_source_keeps_its_meaning_in_each_variant():
    Path("project/include").mkdir(parents=True)
    files = {
        "kernel.c": SOURCE,
        "local.h": LOCAL,
        "include/found.h": "#ifndef FOUND_H\n#define FOUND_H\n#define FOUND (10 * quot)\n#endif",
        "sweet.h": "static int flavour(void) { return 100; }",
        "sour.h": "#define flavour() 200",
    }
    for name, text in files.items():
        Path("project", name).write_text(text)
    configs = [  # <stdlib.h> has a member `quot`.
        {"quot": quot, "FLAVOUR": f'"{flavour}.h"', "shape": [0, quot]}
        for quot, flavour in ((1, "sweet"), (2, "sour"), (3, "sweet"))
    ]
    task = at.CKernel(
        Path("project/kernel.c"),
        "kernel",
        {
            "quot": [1, 2, 3],
            "FLAVOUR": ['"sweet.h"', '"sour.h"'],
            "shape": [[0, 1], [0, 2], [0, 3]],
        },
        workloads=[{"n": 3}, {"n": 4}, {"n": 5}],
        args=lambda rng, n: (at.out(n, np.float64), Scale(2), n, None),
        flags=["-O1", "-I", "project/include", "-DFROM_FLAGS=1000", "-fopenmp"],
    )
    dispatch = dispatch_of(task, configs)
    shutil.rmtree("project")
    dispatch.write("tuned.c")
    for compiler in compilers():
        kernel = build("tuned.c", compiler).kernel
        kernel.argtypes = ctypes.c_void_p, Scale, ctypes.c_size_t, ctypes.c_void_p
        kernel.restype = Returned
        for quot, flavour in ((1, 100), (2, 200), (3, 100)):
            out = np.zeros(quot + 2)
            returned = kernel(out.ctypes.data, Scale(2), out.size, None)
            assert (returned.cells, returned.calls) == (quot, 1)
            assert out.tolist() == [21 * quot + 1002 + flavour] * out.size


CPLUSPLUS = """
#include <algorithm>
#include <array>
#include <math.h>
#include <cstdlib>
struct Pair { float x, y; };
static Pair sqrt(Pair p) { return {(float)sqrt((double)p.x), p.y * rem}; }
extern "C" int c_helper();
int c_helper() { return rem; }
int count = rem;
namespace lib {
template <int N> struct Sum { static int of() { return N; } };
template <class T, int N = 1>
auto transform(T *out, std::array<int, 2> *, long n, int bias = 0) noexcept -> int {
    std::transform(out, out + n, out, [](T) { return sqrt(Pair{4, 1}).y + c_helper() + ::count; });
    return Sum<N>::of() + bias;
}
}
"""
CALLER = """
namespace std { template <class, decltype(sizeof 0)> struct array; }
namespace lib { int transform(float *, std::array<int, 2> *, long, int) noexcept; }
extern "C" int call(float *out, long n) { return lib::transform(out, nullptr, n, 10); }
"""


def test_a_cplusplus_template_in_a_namespace_is_linked_by_its_own_name():
    task = at.CKernel(
        CPLUSPLUS,
        "lib::transform<float, rem>",
        {"rem": [2, 5]},  # <cstdlib> has a member of this name.
        workloads=[{"n": 3}, {"n": 4}],
        args=lambda rng, n: (at.out(n, np.float32), None, n, 0),
        flags="-O0 -std=c++17",
    )
    dispatch_of(task, [{"rem": 2}, {"rem": 5}]).write("tuned.cpp")
    Path("caller.cpp").write_text(CALLER)
    call = build("tuned.cpp", compilers(cplusplus=True)[-1], "../caller.cpp").call
    call.argtypes = ctypes.c_void_p, ctypes.c_long
    for size, block in ((3, 2), (4, 5)):
        out = np.zeros(size, np.float32)
        assert call(out.ctypes.data, size) == block + 10
        assert out.tolist() == [3 * block] * size


def two_variants(source, workloads, args, values=(1, 2), **rule):
    task = at.CKernel(source, "f", {"K": values}, workloads=workloads, args=args, flags="-O0")
    return dispatch_of(task, [{"K": value} for value in values], **rule)


def test_an_entry_goes_to_the_argument_that_equalled_it_and_not_to_its_namesake():
    workloads = [{"m": 2, "n": 3, "type": "f32"}, {"m": 3, "n": 2, "type": "f32"}]
    source = 'extern "C" int f(int m, int n) { return K + 0 * (m + n); }'
    two_variants(source, workloads, lambda rng, m, n: (n, m)).write("swapped.c")
    library = build("swapped.c", compilers(cplusplus=True)[0])
    assert (library.f(3, 2), library.f(2, 3), library.f_variant(3, 2)) == (1, 2, 1)


def test_a_name_that_is_pasted_from_a_renamed_one_is_still_found():
    source = """
    #define PASTE(a, b) a##b
    #define NAMED(a, b) PASTE(a, b)
    static int f_1(void) { return 10; }
    static int f_2(void) { return 20; }
    int f(long n) { return NAMED(NAMED(f, _), K)() + 0 * (n + f_1() + f_2()); }
    """
    two_variants(source, [{"n": 2}, {"n": 4}], lambda rng, n: (n,)).write("pasted.c")
    library = build("pasted.c", compilers()[-1])
    assert (library.f(ctypes.c_long(2)), library.f(ctypes.c_long(4))) == (10, 20)


def test_a_call_that_no_variant_is_valid_for_stops_the_program():
    source = "int f(long n) { return K * n; }"
    dispatch = two_variants(
        source, [{"n": 2}, {"n": 4}], lambda rng, n: (n,), constraints=("K < n",)
    )
    dispatch.write("f.c")
    Path("main.c").write_text("int f(long);\nint main(void) { return f(1); }")
    subprocess.run([compilers()[0], "f.c", "main.c", "-o", "program"], check=True)
    done = subprocess.run(["./program"], capture_output=True, text=True)
    assert done.returncode == (3 if WINDOWS else -signal.SIGABRT)
    assert "f: no tuned variant is valid" in done.stderr


@pytest.mark.parametrize(
    ("source", "entries", "options", "message"),
    [
        ("void f(long size) {}", [3, 4], {}, "'n' cannot be known.*no argument equalled it"),
        ("void f(long n) {}", ["a", "b"], {}, "'n' cannot be known.*not a number.*own name"),
        (
            "typedef K index_t;\nvoid f(index_t n) {}",
            [1, 2],
            {"values": ["int", "short"]},
            "a knob changes the type",
        ),
        ("void f(long n) {}", [1, 2], {"constraints": None}, "Write it as a string"),
        (
            "void f(long n) {}",
            [1, 2],
            {"constraints": ("K in range(n)",)},
            r"range\(\) is given an entry",
        ),
        ('__asm__("label:");\nvoid f(long n) {}', [1, 2], {}, "(?s)do not compile as one.*label"),
    ],
)
def test_what_cannot_be_written_is_refused_and_leaves_no_file(source, entries, options, message):
    def args(rng, n):
        return (n if n in (1, 2) else 7,)

    dispatch = two_variants(source, [{"n": n} for n in entries], args, **options)
    with pytest.raises(at.InputError, match=message):
        dispatch.write("f.c")
    assert not Path("f.c").exists()


def test_names_and_flags_from_records_stay_text():
    workloads = [{"n": n, "note": "*/ #error /* ??/\n\\"} for n in (1, 2)]
    dispatch = two_variants("int f(long n) { return K * n; }", workloads, lambda rng, n: (n,))
    dispatch.source.flags.extend(["-wrapper", "touch,ran", "-fplugin=./missing.so"])
    dispatch.write("f.c")
    assert not Path("ran").exists()
    subprocess.run([compilers()[0], "-Wall", "-Werror", "-fsyntax-only", "f.c"], check=True)


@pytest.mark.parametrize("edited", ["k.c", "step.h"])
def test_an_edit_since_the_run_is_told_and_the_users_code_is_never_replaced(caplog, edited):
    Path("step.h").write_text("#define STEP 1\n")
    Path("k.c").write_text('#include "step.h"\nint k(int n) { return n * K + STEP; }\n')
    Path("plain.c").write_text(plain := "int k(int n) { return n; }\n")
    task = at.CKernel(
        Path("k.c"), "k", {"K": [1, 2]}, args=lambda rng, n: [n], workloads=[{"n": 1}]
    )
    dispatch = dispatch_of(task, [{"K": 2}])
    dispatch.write("tuned.c")
    assert "has changed" not in caplog.text
    Path(edited).write_text(Path(edited).read_text().replace("STEP", "LEAP"))
    dispatch.write("tuned.c")
    assert f"{edited} has changed since it was tuned" in caplog.text
    assert "LEAP" not in Path("tuned.c").read_text()
    for name, cause in ("k.c", "its own source"), ("plain.c", "code that aiotune did not write"):
        with pytest.raises(at.InputError, match=cause):
            dispatch.write(name)
    assert Path("plain.c").read_text() == plain
