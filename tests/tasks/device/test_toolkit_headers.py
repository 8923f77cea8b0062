from tests import kinds
from tests.helpers import python, write

BUILD = """import pickle, aiotune as at
task = at.CudaKernel("k.cu", "f", {"val": [2], "a": [3], "WAY": [0, 1]}, grid=1, block=1)
builder = pickle.loads(task.plan().builder.pickled)
builder.open()
for way in (0, 1):
    config = {"val": 2, "a": 3, "WAY": way}
    print(builder.build(config, [{"bytes": 2, "dtype": "float16"}], "built").get("error"))"""


def test_a_knob_does_not_break_the_toolkits_headers_and_lines_keep_their_numbers(monkeypatch):
    kinds.use_fake_gpus(monkeypatch)
    source = """#include <cuda_fp16.h> // It has parameters named as the knobs are.
        static_assert(val * a == 6 && !WAY, "not this way");
        __global__ void f(__half *y) { *y = __float2half(val); }"""
    write("k.cu", source)
    done = python("-c", BUILD)
    assert done.stdout.startswith("None\n") and "k.cu(2): error" in done.stdout, done
