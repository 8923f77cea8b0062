"""A `Function` that uses PyTorch, CuPy or Triton, each of which is faked."""

import os
import time
from collections import OrderedDict
from pathlib import Path

import pytest

import aiotune as at
from tests.helpers import SharedLog, python, statuses, tune_one, write
from tests.kinds import X

# A FAKE of the little that aiotune asks of PyTorch and CuPy. Work ends only when it is waited for.
FAKE_LIBRARY = """
import time, types
queue = []
def wait():
    while queue:
        queue.pop()()
class Tensor:
    def __init__(self, value, dtype=None): self.value, self.dtype = value, dtype
    def detach(self): return self
    cpu = resolve_conj = float = detach
    def numpy(self): return self.value
    get = numpy
ndarray, version = Tensor, types.SimpleNamespace(hip=None)
runtime = types.SimpleNamespace(deviceSynchronize=wait, getDeviceCount=lambda: 1)
cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=wait, runtime=runtime)
backends = types.SimpleNamespace(mps=types.SimpleNamespace(is_available=lambda: False))
"""


@pytest.mark.parametrize("name", ["torch", "cupy"])
async def test_a_function_waits_for_its_device(name, monkeypatch, tmp_path):
    write(tmp_path / f"{name}.py", FAKE_LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    shared_log, events = SharedLog(tmp_path / "processes"), []

    def launch(way):
        library = __import__(name)
        shared_log.write(way, os.getpid())
        if way == "large":
            raise type("OutOfResources", (Exception,), {"__module__": "triton.runtime"})("no room")
        library.queue.append(lambda: 1 / 0 if way == "fault" else time.sleep(0.02))
        return OrderedDict(y=[library.Tensor(X + (way == "wrong"))])

    space = {"way": ["fault", "large", "wrong", "fine"]}
    task = at.Function(launch, space, reference=lambda: {"y": [X]})
    result = await tune_one(task, confirm=False, on_event=events.append)
    expected = {"fault": "crashed", "large": "invalid", "wrong": "wrong_answer", "fine": "ok"}
    assert statuses(result, "way") == expected
    assert result.cost >= 0.02
    assert len({line.split()[1] for line in shared_log.lines()[:2]}) == 2
    assert sum('device="cuda"' in getattr(event, "message", "") for event in events) == 1


async def test_a_reference_in_bfloat16_sets_the_tolerance(monkeypatch, tmp_path):
    write(tmp_path / "torch.py", FAKE_LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)

    def scaled(by, dtype="torch.bfloat16"):
        return __import__("torch").Tensor(X * by, dtype)

    references = {"coarse": lambda: scaled(1), "fine": lambda: scaled(1, "torch.float32")}
    space = {"by": [1.01, 1.2]}
    tasks = [at.Function(scaled, space, reference=f, name=name) for name, f in references.items()]
    result = await at.tune(tasks, confirm=False, strategy="grid")
    assert statuses(result["coarse"], "by") == {1.01: "ok", 1.2: "wrong_answer"}
    assert statuses(result["fine"], "by") == {1.01: "wrong_answer", 1.2: "wrong_answer"}


def test_a_triton_kernel_travels_with_its_text_and_without_its_cache():
    Path("triton/runtime").mkdir(parents=True)
    fake = """
        import inspect, threading
        class JITFunction:  # A FAKE, which reads its source, and has a lock and a cache.
            def __init__(self, fn, debug=None):
                self.fn, self.debug, self.lock, self.cache = fn, debug, threading.RLock(), []
                self.src = inspect.getsource(fn)
    """
    write("triton/__init__.py", "")  # Without it, an installed Triton would be preferred.
    write("triton/runtime/jit.py", fake)
    host = """
        import pathlib, cloudpickle, aiotune as at
        from triton.runtime.jit import JITFunction
        def seven(): return 7
        kernel = JITFunction(seven, debug=True)
        task = at.Function(lambda k: (kernel.src, kernel.debug, kernel.cache), {"k": [1]})
        before = task.plan()
        kernel.cache.append(1)
        assert task.plan().fingerprint == before.fingerprint
        pathlib.Path("task").write_bytes(cloudpickle.dumps(task))
    """
    done = python(write("host.py", host))
    Path("host.py").unlink()
    far_away = "import pickle as p; task = p.load(open('task', 'rb'))"
    shown = python("-c", f"{far_away}; print(p.loads(task.plan().harness.pickled).function(1))")
    assert shown.stdout == "('def seven(): return 7\\n', True, [])\n", done.stderr + shown.stderr
