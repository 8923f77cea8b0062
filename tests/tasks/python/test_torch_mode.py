"""A worker runs PyTorch with the settings that the user's program has."""

import contextlib

import numpy as np
import pytest

import aiotune as at
from aiotune.tasks.python.torch_mode import TorchMode
from tests.helpers import statuses

torch = pytest.importorskip("torch")

QUICK = {"strategy": "grid", "confirm": False, "workers": 1, "run_timeout": 60}


@contextlib.contextmanager
def doubles_and_tf32():
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def test_a_call_is_tuned_under_its_callers_autocast_and_gradient_mode():
    @at.autotune({"wrong": [1, 0]}, key=[], reference=lambda a, b: a @ b, **QUICK)
    def product(a, b, *, wrong):
        assert not torch.is_grad_enabled()
        return a @ b + wrong

    narrow, wide = torch.ones(8, 8, dtype=torch.bfloat16), torch.ones(8, 8)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(product(narrow, wide), narrow * 8)


def test_a_task_has_the_defaults_that_it_was_made_under_and_the_next_has_its_own():
    def task(dtype, allows_tf32):
        def check(x, tf32):
            assert x.dtype == torch.empty(0).dtype == dtype
            assert torch.backends.cuda.matmul.allow_tf32 == tf32
            return x

        space, name = {"tf32": [allows_tf32, not allows_tf32]}, str(dtype)
        return at.Function(check, space, args=lambda rng: [torch.arange(4.0)], name=name)

    with doubles_and_tf32():
        wide = task(torch.float64, True)
    results = at.tune_sync([wide, task(torch.float32, False)], **QUICK)
    assert statuses(results["torch.float64"], "tf32") == {True: "ok", False: "run_error"}
    assert statuses(results["torch.float32"], "tf32") == {False: "ok", True: "run_error"}


def test_outs_are_made_on_the_default_device_or_on_what_stands_in_for_a_gpu(monkeypatch):
    def arguments(rng):
        return at.out(4, torch.float32), torch.ones(4)

    def devices(out, x, k):
        return out.device.type, x.device.type, torch.empty(1).device.type

    with torch.device("meta"):
        task = at.Function(devices, {"k": [1]}, args=arguments)
    assert task.plan().harness.load().unguarded_caller("cpu")({"k": 1}) == ("meta",) * 3
    monkeypatch.setattr(TorchMode, "current", lambda: TorchMode("cuda:1"))
    plan = at.Function(devices, {"k": [1]}, args=arguments).plan()
    assert plan.fingerprint["timer"] == "device events"
    assert plan.harness.load().unguarded_caller("meta")({"k": 1}) == ("meta",) * 3


@pytest.mark.parametrize(
    ("args", "is_affected"),
    [
        ([np.ones(4)], False),
        (lambda rng: [rng.random(4)], False),
        ([torch.ones(4)], True),
        ([at.inout(torch.ones(4))], True),
        ([at.out(4, torch.float32)], True),
        (lambda rng: [torch.ones(4)], True),
    ],
)
def test_other_defaults_outdate_only_the_records_of_a_task_that_uses_pytorch(args, is_affected):
    def fingerprint():
        return at.Function(lambda x, k: x, {"k": [1]}, args=args).plan().fingerprint

    with doubles_and_tf32():
        other = fingerprint()
    assert (other != fingerprint()) is is_affected
