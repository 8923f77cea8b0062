"""A `Function` that uses a GPU through PyTorch or CuPy, each of which is faked."""

import os
import time
import types
from collections import OrderedDict

import pytest

import aiotune as at
from tests.helpers import SharedLog, statuses, tune_one, write
from tests.kinds import X

# A FAKE of the little that aiotune asks of PyTorch and CuPy. Work ends only when it is waited for.
FAKE_LIBRARY = """
import contextlib, time, types
queue, gpu = [], types.SimpleNamespace(ms=0, is_warm=False, current=0)
def select(index): gpu.current = index
def wait():
    while queue:
        queue.pop(0)()
class Tensor:
    def __init__(self, value, dtype=None, index=0):
        self.value, self.dtype = value, dtype
        self.device = types.SimpleNamespace(type="cuda", index=index, use=lambda: select(index))
    is_cuda, nbytes = True, 4
    def __array__(self): raise TypeError('it is on a GPU')
    def detach(self): return self
    cpu = resolve_conj = float = detach
    def numpy(self): return self.value
    get = numpy
class Event:
    def __init__(self, enable_timing=__name__ == "cupy"): assert enable_timing
    def record(self):  # Only the second GPU does any work.
        self.ms = 0
        if gpu.current == 1: queue.append(lambda: setattr(self, "ms", gpu.ms))
    def elapsed_time(self, end): return end.ms - self.ms
def flush():
    gpu.ms, gpu.is_warm = gpu.ms + 100, False
def empty(count, dtype, device="cuda:1"):
    assert count >= 32 << 20 and dtype == "int32" and (device, gpu.current) == ("cuda:1", 1)
    clear = lambda *value: queue.append(flush)
    return types.SimpleNamespace(zero_=clear, fill=clear)
full, int32, inference_mode = lambda *args: None, "int32", contextlib.nullcontext
ndarray, version = Tensor, types.SimpleNamespace(hip=None)
runtime = types.SimpleNamespace(deviceSynchronize=wait, getDeviceCount=lambda: 1)
cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=wait, runtime=runtime)
cuda.current_device = runtime.getDevice = lambda: gpu.current
cuda.set_device = select
cuda.Event, cuda.get_elapsed_time = Event, Event.elapsed_time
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
        library.queue.append(lambda: 1 / 0 if way == "fault" else time.sleep(0.02))
        return OrderedDict(y=[library.Tensor(X + (way == "wrong"))])

    space = {"way": ["fault", "wrong", "fine"]}
    task = at.Function(launch, space, reference=lambda: {"y": [X]})
    result = await tune_one(task, confirm=False, on_event=events.append)
    expected = {"fault": "crashed", "wrong": "wrong_answer", "fine": "ok"}
    assert statuses(result, "way") == expected
    assert result.cost >= 0.02
    assert len({line.split()[1] for line in shared_log.lines()[:2]}) == 2
    assert sum('device="cuda"' in getattr(event, "message", "") for event in events) == 1


@pytest.mark.parametrize("name", ["torch", "cupy"])
async def test_a_function_is_timed_by_events_on_the_gpu_of_its_arrays_with_a_cold_cache(
    name, monkeypatch, tmp_path
):
    write(tmp_path / f"{name}.py", FAKE_LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)

    def launch(x, ms):
        library = __import__(name)

        def kernel():
            library.gpu.ms += ms / 2 if library.gpu.is_warm else ms
            library.gpu.is_warm = True

        time.sleep(0.001 / ms)  # By the host's clock, the slower kernel would win.
        library.queue.append(kernel)

    def arguments(rng):
        return (__import__(name).Tensor(X, index=1),)

    task = at.Function(launch, {"ms": [1, 4]}, args=arguments)
    result = await tune_one(task, timing=at.Timing(number=3), confirm=False)
    assert {trial.config["ms"]: trial.cost for trial in result.trials} == {1: 0.001, 4: 0.004}


@pytest.mark.parametrize("gpus", [0, 1])
def test_only_a_function_that_may_get_gpu_arrays_parts_with_its_wall_times(gpus, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    second, cpu = types.SimpleNamespace(device="cuda:1"), "cpu"

    class OnGpu(torch.Tensor):
        is_cuda = True

    def has_timer(args):
        task = at.Function(lambda x, k: x, {"k": [1]}, args=args)
        return "timer" in task.plan().fingerprint

    assert has_timer((at.inout(torch.ones(1).as_subclass(OnGpu)),))
    assert not has_timer((torch.ones(1),))
    assert not has_timer(lambda rng: (torch.ones(1, device=cpu),))
    assert not has_timer(lambda rng: ("cuda",))
    assert has_timer(lambda rng: (torch.ones(1).cuda(),)) == gpus
    assert has_timer(lambda rng: (torch.ones(1, device=second.device),)) == gpus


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
