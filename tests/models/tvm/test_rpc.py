"""A model tuned through TVM's own tracker and server, both real processes on loopback."""

import contextlib
import json
import platform
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import aiotune as at
from aiotune import models
from aiotune.models.backend.tvm_import import tvm
from tests.helpers import WINDOWS, aiotune
from tests.models.onnx_models import assert_matches_onnxruntime, save

pytestmark = pytest.mark.usefixtures("no_worker")
ONE = {"trials": 1, "workers": 1, "strategy": "random"}

# TVM's commands would each start these in a second process, and import PyTorch in both.
# Each ends by itself, should a test die before it can end it.
LAUNCH = """import os, sys, time
parent = os.getppid()
from aiotune.models.backend.tvm_import import tvm
from tvm.rpc import server, tracker

def parse_as_the_cpp_server_does(options):
    (seconds,) = (option.removeprefix("-timeout=") for option in options)
    assert seconds.isdigit(), "Timeout is not valid"
    return {"timeout": int(seconds)}

role, port, tracker_port = sys.argv[1], *map(int, sys.argv[2:])
address = "127.0.0.1", port, port + 1
if role == "tracker":
    running = tracker.PopenTrackerServerState(*address, silent=True)
else:
    server._parse_server_opt = parse_as_the_cpp_server_does
    running = server.PopenRPCServerState(
        *address, tracker_addr=("127.0.0.1", tracker_port), key="board", silent=True
    )
while os.getppid() == parent:
    time.sleep(1)
os.killpg(0, 9)
"""


class RpcCluster:
    def __init__(self):
        self.port, self.processes = free_port(), {}
        self.address = f"127.0.0.1:{self.port}"

    def start(self, role):
        port = self.port if role == "tracker" else free_port()
        command = [sys.executable, "-c", LAUNCH, role, str(port), str(self.port)]
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        self.processes[role] = psutil.Popen(command, start_new_session=True, **quiet)

    def stop(self, role):
        process = self.processes.pop(role)
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.communicate()

    def wait_for_board(self):
        for _ in range(600):
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", self.port)).close()
                with contextlib.closing(tvm.rpc.connect_tracker("127.0.0.1", self.port)) as tracker:
                    if tracker.summary()["queue_info"].get("board", {}).get("free"):
                        return
            time.sleep(0.1)
        raise TimeoutError("the board did not register")

    async def tasks(self, path, **options):
        where = {"rpc_tracker": self.address, "rpc_key": "board", "threads": 1}
        return await models.extract_tasks(path, target="native", **where | options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster():
    if WINDOWS:
        pytest.skip("The board would be this machine, and a board runs Linux or Android.")
    cluster = RpcCluster()
    try:
        cluster.start("tracker")
        while cluster.processes["tracker"].poll() is None:
            with (
                contextlib.suppress(OSError),
                socket.create_connection(("127.0.0.1", cluster.port)),
            ):
                break
            time.sleep(0.1)
        cluster.start("server")
        cluster.wait_for_board()
        yield cluster
    finally:
        for role in list(cluster.processes):
            cluster.stop(role)


def perceptron():
    text = "(float[6,40] x) => (float[6,32] y) { p = MatMul(x, w)  y = Relu(p) }"
    return save("mlp.onnx", text, w=(40, 32))


@pytest.mark.parametrize("flags", [[], ["--no-templates"]])
async def test_our_kernels_and_generated_ones_are_timed_on_the_board_and_compile(cluster, flags):
    model = perceptron(), "--target", "native", "--threads", 1, *flags, "--workers", 1
    board = "--rpc-tracker", cluster.address, "--rpc-key", "board"
    done = aiotune("tune", *model, *board, "--trials", 2, "--no-confirm", "--json")
    assert done.returncode == 0, done.stderr
    (task,) = json.loads(done.stdout)
    assert (task["device"], task["check"]) == ("board, over RPC", "reference")
    options = {"target": "native", "threads": 1, "templates": not flags}
    report = await models.compile_model(model[0], "mlp.so", records="tuning", **options)
    assert len(report.tuned) == 1 and not report.untuned
    inputs = {"x": np.ones((6, 40), np.float32)}
    assert_matches_onnxruntime(model[0], inputs, models.load("mlp.so")(inputs))


async def test_a_layer_of_open_sizes_runs_its_stages_on_the_boards_threads(cluster):
    text = """(float[1,side,side,32] x) => (float[1,side,side,32] y) {
        first = Transpose<perm=[0,3,1,2]>(x)
        c = Conv<pads=[1,1,1,1]>(first, w)
        y = Transpose<perm=[0,2,3,1]>(c)
    }"""
    samples = [{"x": np.ones((1, 21, 21, 32), np.float32)}]
    path = save("conv.onnx", text, w=(32, 32, 3, 3))
    tasks = await cluster.tasks(path, samples=samples, threads=2)
    (result,) = (await at.tune(tasks, trials=3, confirm=False, workers=1)).values()
    assert [trial.status for trial in result.trials] == ["ok"] * 3


class Faulty(models.Template):
    def space(self, layer, cpu):
        return {"call": ["pause"]}

    def compute(self, layer, config, data, weights):
        from tvm import te, tirx

        return te.compute(
            layer.shape, lambda i, j: data[i, j] + tirx.call_extern("int32", config["call"])
        )


async def test_a_hang_on_the_board_is_a_timeout_and_the_board_comes_back(cluster):
    tasks = await cluster.tasks(perceptron(), templates=[Faulty()])
    options = {"trials": 3, "run_timeout": 1.5, "confirm": False, "workers": 1}
    (result,) = (await at.tune(tasks, **options)).values()
    statuses = [(trial.config["algorithm"], trial.status) for trial in result.trials]
    assert sorted(statuses) == [("Faulty", "timeout"), *[("packed", "ok")] * 2]


async def test_a_missing_tracker_or_key_is_named(cluster):
    with pytest.raises(at.InputError, match=r"No server has registered as 'baord'.*Did you mean"):
        await at.tune(await cluster.tasks(perceptron(), rpc_key="baord"), **ONE)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(at.InputError, match=f"Cannot reach the RPC tracker at {address}"):
            await at.tune(await cluster.tasks(perceptron(), rpc_tracker=address), **ONE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rpc_key": "board"}, "Give both"),
        ({"rpc_key": "board", "rpc_tracker": "localhost:99999"}, "HOST:PORT"),
        ({"rpc_key": "a b", "rpc_tracker": "localhost"}, "one word"),
        ({"rpc_key": "board", "rpc_tracker": "localhost"}, "which CPU the board has"),
        ({"compiler": "cc"}, "only for a board"),
    ],
)
async def test_bad_board_options_are_refused_before_any_connection(options, message):
    with pytest.raises(at.InputError, match=message):
        await models.extract_tasks("unread.onnx", **options)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("aarch64-linux-gnu-gcc"),
    reason="needs a cross-compiler",
)
@pytest.mark.parametrize("templates", [True, False])
async def test_a_model_is_cross_compiled(templates):
    options = {"target": "cortex-a76", "compiler": "aarch64-linux-gnu-gcc"}
    report = await models.compile_model(perceptron(), "arm.so", templates=templates, **options)
    assert report.path.read_bytes()[18] == 183  # ELF's number for AArch64.
    with pytest.raises(at.InputError, match="compiled for cortex-a76, but this machine is x86_64"):
        models.load("arm.so")


async def test_a_board_that_restarts_loses_no_trial_and_one_that_stays_away_is_not_blamed(cluster):
    """It is last, as it leaves no board."""
    tasks = await cluster.tasks(perceptron())

    def after_first_trial(act):
        acts = [act]
        return lambda event: isinstance(event, at.TrialFinished) and acts and acts.pop()()

    def restart():
        cluster.stop("server")
        cluster.start("server")

    options = {"confirm": False, "records": "r", "strategy": "random", "workers": 1}
    (result,) = (
        await at.tune(tasks, trials=3, on_event=after_first_trial(restart), **options)
    ).values()
    assert [trial.status for trial in result.trials] == ["ok"] * 3
    leave = after_first_trial(lambda: cluster.stop("server"))
    limits = {"build_timeout": 4, "run_timeout": 2}
    result = await at.tune(tasks, trials=40, on_event=leave, **limits, **options)
    assert result.reason == "no_workers"
    assert {trial.status for task in result.values() for trial in task.trials} == {"ok"}
