"""What `models.load` returns."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

from aiotune import InputError
from aiotune.models.backend import link
from aiotune.models.runtime.kernel_call import KernelCall
from aiotune.models.runtime.native import NativeModel
from tests.models.runtime import programs
from tests.models.runtime.programs import Builder, N, floats, kernel

A = floats(6)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    metadata = {"source": "m.onnx", "example_sizes": {"n": 5}, "symbols": {"n": "the length"}}
    builder = programs.reversed_sum()
    builder.output("twice", builder.call("add", *[builder.program.inputs[0][1]] * 2), (1, N))
    return builder.load(tmp_path_factory.mktemp("model") / "m.so", metadata=metadata)


def test_it_describes_itself(model):
    assert (model.outputs, model.threads, model.source.name) == (["y", "twice"], 1, "m.onnx")
    assert (model.inputs["a"].shape, model.inputs["a"].dtype) == (("n",), "float32")
    assert [output.shape for output in model(model.example_inputs())] == [(5,), (1, 5)]
    timings = model.profile(a=A, b=A)
    assert [task for task, _ in timings] == ["add", "reverse", "add", "add"]
    assert all(seconds > 0 for _, seconds in timings)


def test_it_stands_in_for_an_inference_session(model):
    proto = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        same (float["the length"] a, float["the length"] b)
            => (float["the length"] y, float[1, "the length"] twice)
        <int64[1] back = {-1}, int64[1] end = {-99}, int64[1] axes = {0}> {
            total = Add(a, b)
            backwards = Slice(total, back, end, axes, back)
            y = Add(backwards, a)
            doubled = Add(a, a)
            twice = Unsqueeze(doubled, axes)
        }""")
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=model.get_providers()
    )
    for method in "get_inputs", "get_outputs":
        ours, theirs = (
            [(port.name, port.shape, port.type) for port in getattr(runner, method)()]
            for runner in (model, session)
        )
        assert ours == theirs
    feed = {"a": A, "b": [1, 2, 3, 4, 5, 6.5]}
    for names in None, [], ["twice"], ["twice", "y"]:
        ours = model.run(output_names=names, input_feed=feed, run_options=onnxruntime.RunOptions())
        np.testing.assert_equal(ours, session.run(names, feed))
    with pytest.raises(InputError, match=r"no output 'twise'\. Did you mean 'twice'"):
        model.run(["twise"], feed)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"a": A, "b": A, "bb": A}, r"no input 'bb'\. Did you mean 'b'"),
        ({"a": A}, r"'b' is missing.*float32\[n\]"),
        ({"a": A, "b": A[None]}, r"'b' has shape \[1, 6\], but the model was compiled for \[n\]"),
        ({"a": A, "b": A.reshape(2, 3).T}, r"'b' has shape \[3, 2\], but the model was compiled"),
        ({"a": A, "b": A.astype(float)}, "dtype float64, but the model takes float32"),
        ({"a": A, "b": [[1], [2, 3]]}, "'b' is not an array"),
        ({"a": A, "b": np.broadcast_to(A[0], 2**60)}, "Cannot allocate a copy of input 'b'"),
        ([A, A], "Give the inputs by name. They are: a, b"),
    ],
)
def test_wrong_inputs_are_named(model, feed, message):
    with pytest.raises(InputError, match=message):
        model(feed)


def test_arrays_in_any_layout_are_read_rightly(model):
    unaligned = np.frombuffer(b"." + A.tobytes(), np.float32, offset=1)
    for same in np.repeat(A, 2)[::2], A.astype(">f4"), unaligned, memoryview(A):
        np.testing.assert_equal(model(a=same, b=A), model(a=A, b=A))


def test_inputs_are_not_copied_even_if_read_only_or_once_outputs():
    builder = Builder()
    x = builder.input("x", N)
    builder.output("address", builder.call("address", x, sizes=[1], dtype="int64"))
    model = builder.output("cache", builder.call("reverse", x)).load()
    array = np.frombuffer(floats(100_000).tobytes(), np.float32)
    for _ in range(3):
        address, cache = model(x=array)
        assert address == array.ctypes.data
        array = cache


def test_an_outputs_memory_is_reused_only_once_no_view_is_left(model):
    a = floats(100_000)
    first = model(a=a, b=a)[0]
    address, expected, view = first.ctypes.data, first[5:].copy(), first[2:][3:]
    assert (first.flags.writeable, address % 64) == (True, 0)
    del first
    held = [model(a=-a, b=a) for _ in range(4)]
    np.testing.assert_array_equal(view, expected)
    del view
    held.append(model(a=a[1:], b=a[1:]))
    assert address in [output.ctypes.data for output in held[-1]]


@pytest.mark.parametrize("threads", [1, 2])
def test_an_index_out_of_range_names_its_layer_and_its_input(threads):
    builder, table = Builder(), floats(13)
    scale = builder.input("scale", 13)
    ids = builder.call("divide", builder.input("divisors", N, dtype="int64"), dtype="int64")
    scaled = builder.call("add", scale, builder.constant(table))
    builder.output("y", builder.call("look_up", ids, scaled, sizes=[N, 13], name="rows"))
    model = builder.load(threads=threads)
    for place in 0, 40_000, -1:
        divisors = np.full(50_000, 4)
        divisors[place] = -2
        with pytest.raises(InputError) as caught:
            model(divisors=divisors, scale=table)
        assert str(caught.value) == (
            "The index -6 is out of range for an axis of size 13, in the layer 'rows'. It comes "
            "from input 'divisors' of shape [50000]."
        )
    with pytest.raises(InputError, match=r"divided by zero, in the layer 'rows'.*'divisors'"):
        model(divisors=np.array([1, 0]), scale=table)
    assert model(divisors=np.array([4]), scale=table)[0] == 2 * table[3]


def test_a_trace_shows_each_named_value():
    model, seen = NativeModel(programs.reversed_sum().write()), {}
    model.trace({"a": A, "b": A}, lambda name, value: seen.update({name: value.copy()}))
    np.testing.assert_equal(seen, {"total": 2 * A, "backwards": 2 * A[::-1]})
    with pytest.raises(ZeroDivisionError):
        model.trace({"a": A, "b": A}, lambda name, value: 1 // 0)


def kernel_call(name, arrays, sizes, threads, folder):
    link.link_kernel(kernel(name), ["cc"], folder / "kernel.so")
    runtime = link.runtime_library(["cc"])
    return KernelCall(runtime, folder / "kernel.so", name, arrays, sizes, threads)


@pytest.mark.parametrize("items", [1, 2, 31, 33, 1000])
def test_every_item_is_run_once_a_call(items, tmp_path):
    visits = np.zeros(items, np.int32)
    assert kernel_call("count_visits", [visits], [items], 4, tmp_path).time(2000) > 0
    assert set(visits) == {2000}


def test_a_candidate_takes_copies_in_turn(tmp_path):
    original, *copies = np.zeros((4, 5), np.int32)
    call = kernel_call("count_visits", [original], [5], 1, tmp_path)
    call.time(4, (0, copies))
    call.time(4, (0, copies))
    call.run()
    assert [visits[0] for visits in (original, *copies)] == [1, 3, 3, 2]
    call.close()
    with pytest.raises(ValueError, match="closed"):
        call.run()


def test_a_candidates_fault_is_raised(tmp_path):
    call = kernel_call("look_up", [np.array([6]), A, floats(1)], [1, 6], 1, tmp_path)
    with pytest.raises(InputError, match="index 6 is out of range"):
        call.run()
