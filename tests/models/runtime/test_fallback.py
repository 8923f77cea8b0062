"""Pieces that run in ONNX Runtime."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from aiotune import InputError
from aiotune.models.graph.program import Buffer, FallbackCall, Port
from tests.models.runtime import programs
from tests.models.runtime.programs import Builder, N, floats, piece

TABLE = floats(400_000)


def test_a_piece_reads_its_weights_from_the_file_and_is_named_by_its_nodes():
    model = programs.with_piece(TABLE).load(threads=2)

    def is_right(size):
        ids = np.arange(size) * 1000
        return np.array_equal(model(ids=ids)[0], 2 * TABLE[ids])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(100)))
    tasks = [task for task, _ in model.profile(ids=np.array([1]))]
    assert tasks == ["ONNX Runtime: Gather /g", "add"]


def test_a_pieces_failure_is_raised_and_holds_nothing():
    model = programs.with_piece(TABLE).load()
    with pytest.raises(InputError, match=r"(?s)cannot run Gather /g: .*out of data bounds"):
        model(ids=np.array([len(TABLE)]))
    assert model(ids=np.array([3]))[0] == 2 * TABLE[3]
    del model
    gc.collect()
    if sys.platform == "linux":
        assert str(Path("m.so").absolute()) not in Path("/proc/self/maps").read_text()


def test_a_shape_other_than_the_planned_one_is_an_error():
    builder, found = Builder(), Buffer("float32", N)
    text = "(float[n] x) => (float[k] y) { y = Unique(x) }"
    unique = piece(text, ["Unique /u"], [Port("y", "float32", (N,))])
    builder.program.calls.append(FallbackCall(unique, [(builder.input("x", N), (N,))], [found]))
    model = builder.output("y", found).load()
    assert model(x=np.array([2, 1], "f"))[0].tolist() == [1, 2]
    with pytest.raises(InputError, match=r"'y' of Unique /u is float32\[1\], but .* float32\[2\]"):
        model(x=np.ones(2, "f"))


def test_strings_sequences_and_unknown_shapes_pass_straight_through():
    builder, text_in, parts_in = Builder(), Buffer("object", 0), Buffer("object", 0)
    x = builder.input("x", N)
    builder.program.inputs += [(Port("text", "object", None), text_in)]
    builder.program.inputs += [(Port("parts", "object", None), parts_in)]
    graph = """(float[n] doubled, string[words] text, seq(float[k]) parts)
        => (int64[1, found] where, string[words] twice, seq(float) more) {
        where = NonZero(doubled)
        twice = StringConcat(text, text)
        more = SequenceInsert(parts, doubled)
    }"""
    ports = [
        Port("where", "int64", None),
        Port("twice", "object", None),
        Port("more", "object", None),
    ]
    doubled = builder.call("add", x, x)
    reads = [(doubled, (N,)), (text_in, ()), (parts_in, ())]
    builder.program.calls.append(FallbackCall(piece(graph, ["Many"], ports), reads, [None] * 3))
    builder.program.outputs += [(port, None) for port in reversed(ports)]
    model = builder.load()

    feed = {"x": np.array([0, 1, 2], "f"), "text": np.array(["a", "é"]), "parts": [np.ones(1, "f")]}
    more, twice, where = model.run(None, feed)
    model.run(None, feed | {"x": np.zeros(3, "f")})

    assert [part.tolist() for part in more] == [[1], [0, 2, 4]]
    assert (twice.tolist(), where.tolist()) == (["aa", "éé"], [[1, 2]])
    assert [(port.type, port.shape) for port in model.get_inputs()[1:]] == [
        ("tensor(string)", ["words"]),
        ("seq(tensor(float))", []),
    ]
    assert model.get_outputs()[2].shape == [1, "found"]
    with pytest.raises(InputError, match=r"'text' is missing.* text object, parts object\."):
        model(x=feed["x"])
