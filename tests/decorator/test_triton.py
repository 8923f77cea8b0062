"""Kernels that move over from `triton.autotune`, run by Triton's interpreter and on a GPU."""

import json
import os
from pathlib import Path

import pytest

import aiotune as at
from tests.helpers import python

triton = pytest.importorskip("triton")
torch = pytest.importorskip("torch")
tl = triton.language


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def outcome(request, tmp_path_factory):
    if (device := request.param) == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    program = Path(__file__).with_name("triton_program.py")
    done = python(program, device, env=environment, cwd=tmp_path_factory.mktemp("triton"))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"device": device}


def statuses(outcome, name, *knobs):
    return {
        " ".join(str(config[knob]) for knob in knobs): status
        for task, config, status in outcome["trials"]
        if task == name
    }


def test_a_function_is_checked_by_its_kernels_answers(outcome):
    assert statuses(outcome, "add", "skips") == {"0": "ok", "1": "wrong_answer"}
    assert statuses(outcome, "softmax", "block") == {"32": "ok"}
    assert outcome["checked_here"]["softmax"] == "wrong_answer"


def test_an_objective_launches_a_kernel(outcome):
    assert outcome["objective"] == 8 + 9


def test_only_a_dot_that_may_be_tf32_is_allowed_its_error(outcome):
    assert statuses(outcome, "tf32", "bits") == {"13": "ok"}
    assert statuses(outcome, "ieee", "bits") == {"0": "ok"}
    assert [outcome["checked_here"][name] for name in ("tf32", "ieee")] == ["wrong_answer"] * 2
    assert [notice[:5] for notice in outcome["notices"] if "TF32" in notice] == ["tf32:"]


def test_every_config_that_pruning_keeps_is_tried_though_the_first_are_invalid(outcome):
    refused = {f"{2048 << n} 16 None": "invalid" for n in range(4)}
    rest = {"16 16 None": "ok", "32 32 None": "ok", "32 16 True": "wrong_answer"}
    assert statuses(outcome, "matmul", "TILE", "DEPTH", "SKIPS") == refused | rest
    assert outcome["matmul"] < (1e-5 if outcome["device"] == "cpu" else 5e-3)


def test_arguments_are_restored_zeroed_and_hooked_as_triton_does(outcome):
    assert statuses(outcome, "layer_norm_backward", "ROWS") == {"1": "ok", "4": "ok"}
    assert len(outcome["layer_norm"]) == 6
    assert max(outcome["layer_norm"]) < 1e-4


def test_records_name_the_device_that_holds_the_tensors(outcome):
    is_on_gpu = outcome["device"] == "cuda"
    expected = torch.cuda.get_device_name() if is_on_gpu else outcome["devices"]["cost"]
    assert outcome["devices"]["matmul"] == expected


@triton.jit
def fill(y, n, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), n)


def block(size, **options):
    return triton.Config({"BLOCK": size}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"BLOCK": [8]}}, "not both"),
        ({"restore_value": "y"}, "list of argument names"),
        ({"reset_to_zero": ["z"]}, "reset_to_zero names 'z'"),
        ({"cache_results": True}, "Remove cache_results= from autotune: records="),
        ({"prune_configs_by": {"topk": 2}}, "unknown key, 'topk'.*top_k"),
        ({"configs": [block(8), block(8, pre_hook=print)]}, "differ only in their pre_hook"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(at.InputError, match=message):
        at.autotune(**{"configs": [block(8)], "key": ["n"]} | options)(fill)


def test_a_plain_function_is_refused_what_only_a_launch_would_get():
    for config, message in ((block(8, pre_hook=print), "no Triton"), (block(tl.int8), "JSON")):
        with pytest.raises(at.InputError, match=message):
            at.autotune([config], key=[])(lambda **config: None)


def test_a_performance_model_prunes_and_a_hook_sees_every_argument(monkeypatch):
    monkeypatch.setenv("AIOTUNE_BACKGROUND", "0")  # The call gets the first config that is kept.

    def show(named_args):
        raise LookupError(named_args)

    def distance(n, BLOCK, **others):
        return abs(BLOCK - n)

    configs = [block(size, num_warps=2, pre_hook=show) for size in (8, 16, 32)]
    pruning = {"perf_model": distance, "top_k": 1}
    kernel = at.autotune(configs, key=["n"], prune_configs_by=pruning)(fill)
    with pytest.raises(LookupError) as seen:
        kernel[(1,)](None, n=17)
    assert seen.value.args[0] == {"y": None, "n": 17} | configs[1].all_kwargs()
    with pytest.raises(at.InputError, match=r"BLOCK=5.* is not among the kernel's configs"):
        kernel[(1,)](None, 17, BLOCK=5)
