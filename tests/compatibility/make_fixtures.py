"""Makes the fixtures of a release, with that release's code.

From an empty folder, on x86-64 Linux with every extra, the test group and PoCL:

    PYTHONPATH=RELEASE:CHECKOUT python -m tests.compatibility.make_fixtures OUTPUT

OUTPUT is CHECKOUT/tests/compatibility/fixtures/COMMIT, where the tests find it. Fixtures are never
made again or edited: a test that fails on them means that the code has broken a promise.
"""

import asyncio
import contextlib
import json
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import aiotune as at
from aiotune import models
from tests.compatibility import jobs, service, support, surface, tasks
from tests.compatibility.support import aiotune, aiotune_json, records_in

ATTEMPTS = 5
SHAPE = (1, 3, 16, 16)


def laid_out(value, indent=""):
    """JSON in which only a long list or object is spread over lines, an entry on each."""
    flat = json.dumps(value)
    if len(flat) < 1500 or not isinstance(value, dict | list):
        return flat
    inner = f"{indent} "
    if isinstance(value, list):
        entries = [f"{inner}{laid_out(item, inner)}" for item in value]
    else:
        entries = [f"{inner}{json.dumps(key)}: {laid_out(value[key], inner)}" for key in value]
    return "\n".join([flat[0], ",\n".join(entries), f"{indent}{flat[-1]}"])


def write_json(path, value):
    path.write_text(laid_out(value) + "\n", "utf-8")


def write_model(path, nodes, shapes, weights):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.2, shape).astype("f4") for name, shape in weights.items()}
    given, made = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in shapes.items()
    )
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, path.stem, given, made, constants)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def make_models(folder):
    folder.mkdir()
    node = helper.make_node
    nodes = [
        node("Conv", ["image", "w1", "b1"], ["convolved"], pads=[1] * 4),
        node("Relu", ["convolved"], ["positive"]),
        node("MaxPool", ["positive"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["pooled", "w2"], ["mixed"], pads=[1] * 4, group=8),
        node("Add", ["mixed", "pooled"], ["summed"]),
        node("GlobalAveragePool", ["summed"], ["mean"]),
        node("Flatten", ["mean"], ["flat"]),
        node("Gemm", ["flat", "w3", "b3"], ["scores"]),
        node("Softmax", ["scores"], ["odds"]),
    ]
    weights = {"w1": (8, 3, 3, 3), "b1": 8, "w2": (8, 1, 3, 3), "w3": (8, 10), "b3": 10}
    write_model(folder / "network.onnx", nodes, {"image": SHAPE, "odds": (1, 10)}, weights)
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    write_model(folder / "dense.onnx", nodes, {"x": (4, 16), "y": (4, 8)}, {"w": (16, 8)})
    rng = np.random.default_rng(1)
    for name in ("network", "dense"):
        session = onnxruntime.InferenceSession(folder / f"{name}.onnx")
        inputs = {arg.name: rng.normal(size=arg.shape).astype("f4") for arg in session.get_inputs()}
        outputs = zip(session.get_outputs(), session.run(None, inputs), strict=True)
        np.savez(folder / f"{name}-inputs.npz", **inputs)
        np.savez(folder / f"{name}-outputs.npz", **{arg.name: array for arg, array in outputs})


@contextlib.contextmanager
def workplace(output):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        jobs.copy_files(".")
        shutil.copytree(output / "models", ".", dirs_exist_ok=True)
        yield


def local_paths():
    roots = Path(at.__file__).parents[1], support.HERE.parents[1], sys.prefix, sys.base_prefix
    return [*map(str, roots), str(Path.home()), tempfile.gettempdir()]


def hide_paths(folder):
    """Only the text of errors holds any."""
    pattern = "|".join(re.escape(f"{path}/") for path in local_paths())
    for path in Path(folder).rglob("*"):
        if path.is_file():
            path.write_text(re.sub(pattern, "/somewhere/", path.read_text("utf-8")), "utf-8")


def require_nothing_local(output):
    pattern = "|".join(re.escape(f"{path}/") for path in local_paths())
    pattern += rf'|["@/]{re.escape(socket.gethostname())}[":/]'
    for path in output.rglob("*"):
        if path.is_file() and (found := re.search(pattern.encode(), path.read_bytes())):
            sys.exit(f"{path} holds {found[0]!r}.")


async def make_job(name, job, output):
    """A trial under way when a search stops may be a new best, and then the job is not finished."""
    for _ in range(ATTEMPTS):
        with workplace(output):
            await jobs.run(job, "records")
            hide_paths("records")
            lines = records_in("records")
            results = await jobs.run(job, "records")
            assert all(task["config"] is not None for task in results.values()), results
            if records_in("records") == lines:
                (file,) = Path("records").glob("*.jsonl")
                shutil.copy(file, output / "records")
                write_json(output / "results" / f"{name}.json", results)
                return file.name
    sys.exit(f"The job {name} measured again in each of {ATTEMPTS} attempts.")


async def make_library(name, records, output):
    file, options = tasks.MODELS[name]
    with workplace(output):
        lines = support.read_lines(records)
        winners = support.winners_in(records, lines[0]["task"]["device"])
        support.write_records("records", support.without_close_rivals(lines, winners))
        report = await models.compile_model(file, f"{name}.so", records="records", **options)
        assert report.latency is None and not report.untuned
        shutil.copyfile(report.path, output / "models" / report.path.name)
        model = models.load(report.path)
        layers = [layer for layer, _ in model.profile(model.example_inputs())]
        described = {"winners": winners, "configs": report.configs, "layers": layers}
        described["estimated_latency"] = report.estimated_latency
        write_json(output / "models" / f"{name}.json", described)


async def make_service(output):
    async def start(**request):
        return (await client.post("/runs", json=request)).raise_for_status().json()["id"]

    def has_trials(count):
        return lambda state: state["tasks"] and state["tasks"][0]["trials"] >= count

    runs = {}
    async with service.serving("served") as client:
        runs["finished"] = await start(tasks=[{"name": "sized", "parameters": {"n": 3}}], seed=1)
        await service.wait_for(client, runs["finished"], service.has_ended)
        runs["failed"] = await start(tasks=["broken"])
        await service.wait_for(client, runs["failed"], service.has_ended)
        runs["cancelled"] = await start(tasks=["long"], trials=12, strategy="random")
        await service.wait_for(client, runs["cancelled"], has_trials(2))
        await client.post(f"/runs/{runs['cancelled']}/cancel")
        await service.wait_for(client, runs["cancelled"], service.has_ended)
        resumed = await client.post(f"/runs/{runs['cancelled']}/resume")
        runs["interrupted"] = resumed.json()["id"]
        await service.wait_for(client, runs["interrupted"], has_trials(6))
    hide_paths("served")
    shutil.copytree("served", output / "service", ignore=shutil.ignore_patterns("*.lock", ".*"))
    paths = ["/health", "/runs", f"/runs?limit=1&before={runs['cancelled']}", "/best"]
    paths += ['/best?task=sized&workload={"n":3}', "/tasks"]
    for run in runs.values():
        parts = "", "/events", "/events?after=1", "/trials", "/trials?after=1&limit=1"
        paths += [f"/runs/{run}{part}" for part in parts]
    async with service.serving("served") as client:
        answers = {path: await service.answer(client, path) for path in paths}
        openapi = await service.answer(client, "/openapi.json")
    assert [answers[f"/runs/{run}"]["state"] for run in runs.values()] == [*runs]
    write_json(output / "service.json", {"runs": runs, "answers": answers})
    return openapi


async def main(output):
    print(f"Making fixtures with {at.__file__}")
    for name in ("records", "results"):
        (output / name).mkdir(parents=True)
    make_models(output / "models")
    files = {}
    for name, job in jobs.JOBS.items():
        print(name, flush=True)
        files[name] = await make_job(name, job, output)
    for name in ("templates", "generated"):
        await make_library(name, output / "records" / files[name], output)
    with workplace(output):
        openapi = await make_service(output)
        records = shutil.copytree(output / "records", "records")
        lines = records_in(records)
        assert {line["kind"] for line in lines} == {"trial", "winner", "retracted"}
        assert {line["status"] for line in lines} == set(at.Status)
        # Which device's winner is served would depend on the machine, if a task had two.
        places = {(line["task"]["name"], line["task"]["device"]) for line in lines}
        assert len(places) == len(dict(places))
        device = lines[0]["task"]["device"]
        aiotune("export", records, "-o", output / "exported-winners.json")
        write_json(output / "winners.json", support.winners_in(records, device))
        write_json(output / "trials.json", support.exported_trials(records))
        described = {
            "python": surface.python_surface(),
            "cli": surface.cli_surface(),
            "http": surface.http_surface(openapi),
            "every-key.toml": aiotune_json("tasks", "every-key.toml"),
        }
        write_json(output / "surface.json", described)
    facts = {"python": support.PYTHON, "numpy": np.__version__, "device": device, "jobs": files}
    write_json(output / "release.json", facts)
    require_nothing_local(output)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(Path(sys.argv[1]).absolute()))
