"""NULL, structs and complex numbers as a C kernel's arguments."""

import ctypes
import shutil

import numpy as np
import pytest

import aiotune as at
from aiotune.tasks.c.call import type_flags
from tests.helpers import WINDOWS, run_shown_command, statuses, tune_one

SMALL = np.dtype([("count", "i4"), ("by", "f4")])
LARGE = np.dtype([("flag", "u1"), ("terms", "f8", (3,)), ("inner", SMALL)], align=True)
SOURCE = """
#ifdef __cplusplus
#include <complex>
#define COMPLEX(type) const std::complex<type> &
#define IMAG(z) z.imag()
#else
#define COMPLEX(type) type _Complex
#define IMAG(z) __imag__ z
#endif
typedef struct { int count; float by; } Small;
struct Large { unsigned char flag; double terms[3]; Small inner; };
typedef struct { float re, im; } Pair;
#define mix mix_v2
static void mix(double *y, const float *bias, void (*hook)(int, int), const Small small, /* , */
                struct Large large, COMPLEX(REAL) z, Pair pair, short n) {
    y[0] = !bias && !hook;
    y[1] = small.count * small.by;
    y[2] = large.flag + large.terms[2] + large.inner.by;
    y[3] = IMAG(z) + pair.im + n;
}
"""
LANGUAGES = [
    "c",
    pytest.param("c++", marks=pytest.mark.skipif(not shutil.which("c++"), reason="no C++")),
]


def struct(dtype, *fields):
    return np.array(fields, dtype)[()]


@pytest.mark.parametrize("language", LANGUAGES)
async def test_values_reach_a_kernel_in_tuning_and_afterwards(language):
    small, large = struct(SMALL, 3, 0.5), struct(LARGE, 1, (0, 0, 10), (0, 100))
    task = at.CKernel(
        SOURCE,
        "mix",
        {"REAL": ["float", "double", "long double"]},
        args=(at.out(4, float), None, None, small, large, 1 + 2j, np.complex64(20j), 200),
        reference=lambda *args: [1, 1.5, 111, 222],
        language=language,
        flags="-O1 -Wall -Wextra -Werror",
    )
    result = await tune_one(task, confirm=False)
    *narrow, widest = (trial.error for trial in result.trials)
    assert narrow == [None] * 2
    assert "not a complex type that NumPy has" in widest if WINDOWS else widest is None
    tuned = task.tuned({"REAL": "float"})
    assert tuned(None, None, struct(SMALL, 3, 2), large, 5j, 7, 200).tolist() == [1, 6, 111, 205]
    refused = {
        "must be None": (np.ones(1, "f4"), None, small, large),
        "one struct of type": (None, None, large, large),
        "has inner.count = 9": (None, None, small, struct(LARGE, 1, (0, 0, 0), (9, 0))),
    }
    for message, values in refused.items():
        with pytest.raises(at.InputError, match=message):
            tuned(*values, 1j, 1j, 200)


@pytest.mark.parametrize("language", LANGUAGES)
async def test_a_parameter_of_another_size_or_kind_is_refused(language):
    source = """typedef struct { int count; float by; } Small; typedef struct { int n; } Less;
    void take(int *y, TYPE value) { *y = sizeof value; }"""
    space = {"TYPE": ["Small", "Less", "Small *", "double"]}
    options = {"reference": lambda value: [8], "language": language}
    task = at.CKernel(source, "take", space, args=(at.out(1, "i4"), struct(SMALL, 1, 2)), **options)
    errors = {t.config["TYPE"]: t.error for t in (await tune_one(task, confirm=False)).trials}
    assert errors.pop("Small") is None
    assert all("args[1] is a struct of 8 bytes, but" in error for error in errors.values())

    task = at.CKernel(source, "take", {"TYPE": ["double"]}, args=(at.out(1, "i4"), 1j), **options)
    with pytest.raises(at.TuningError, match="is a complex number, but") as caught:
        await tune_one(task)
    assert "is a complex number, but" in run_shown_command(caught.value).stderr


class Line(ctypes.Structure):
    _fields_ = (("slope", ctypes.c_float), ("offset", ctypes.c_float))


async def test_a_ctypes_struct_goes_in_and_structs_come_out_within_tolerance():
    source = """struct Line { float slope, offset; };
    void flip(struct Line *y, struct Line line) {
        y->slope = line.offset + ERROR;
        y->offset = line.slope;
    }"""
    dtype = np.dtype(Line)
    task = at.CKernel(
        source,
        "flip",
        {"ERROR": [1e-5, 0.1]},
        args=(at.out(1, dtype), Line(1, 2)),
        reference=lambda line: np.array([(line.offset, line.slope)], dtype),
    )
    result = await tune_one(task, confirm=False)
    assert statuses(result, "ERROR") == {1e-5: "ok", 0.1: "wrong_answer"}
    assert task.tuned({"ERROR": 1e-5})(Line(3, 4))["offset"] == 3


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("void f(int a[1][2], T);", "T"),
        ("void f(int, const struct T);", "const struct T"),
        ("void f(int, float _Complex);", "float _Complex"),
        ("void f(int, _Complex long double z) {}", "_Complex long double"),
        ("void f(int a, register T const t __attribute__((unused))) {}", "T const"),
        ('void f(int a,\n# 3 "a,(.c"\nT t) {} void g() { puts("}"); f(1, u); }', "T"),
    ],
)
def test_a_type_is_read_from_any_declaration(declaration, expected):
    text = f"{declaration} void call() {{ aiotune_kernel = &f; }}"
    assert type_flags(text, [1]) == [f"-Daiotune_type_1={expected}"]
