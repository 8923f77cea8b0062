"""Fetches a real model from huggingface.co, writes it as ONNX, tunes it, compiles it and runs it.

    pip install ".[models]" huggingface_hub safetensors
    python examples/hub_models.py resnet18 --seconds 120

The weights are their publishers': timm's ResNets, Google's BERT, and Xenova's ONNX export of
sentence-transformers' all-MiniLM-L6-v2. MobileNetV2 has random ones.
"""

import argparse
import asyncio
import shutil
import time
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

import aiotune as at
from aiotune import models

TOKENS = {name: [1, 128] for name in ("input_ids", "attention_mask", "token_type_ids")}


class Graph:
    """Just enough to write a network down from its published weights."""

    def __init__(self, repository):
        published = repository and hf_hub_download(repository, "model.safetensors")
        self.weights = load_file(published) if published else {}
        self.nodes = []
        self.used = {}

    def op(self, kind, *inputs, **attributes):
        names = []
        for given in inputs:
            name = given if isinstance(given, str) else f"constant{len(self.used)}"
            value = self.weights.get(given) if isinstance(given, str) else given
            if value is not None:
                self.used[name] = numpy_helper.from_array(np.asarray(value), name)
            names.append(name)
        output = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def save(self, path, inputs, output, shape):
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)
        graph = helper.make_graph(self.nodes, path.stem, inputs, [result], self.used.values())
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def write_resnet(repository, path):
    graph = Graph(repository)

    def conv(x, name, norm, stride):
        # Batch norm is folded into the weights, as exporters do.
        mean, variance, gain, bias = (
            graph.weights[f"{norm}.{part}"]
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        scale = gain / np.sqrt(variance + 1e-5)
        weight = graph.weights[f"{name}.weight"] * scale[:, None, None, None]
        size = weight.shape[-1]
        shape = {"strides": [stride] * 2, "pads": [size // 2] * 4, "kernel_shape": [size] * 2}
        return graph.op("Conv", x, weight, bias - mean * scale, **shape)

    x = graph.op("Relu", conv("image", "conv1", "bn1", 2))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({key[:8] for key in graph.weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = [1, stride, 1] if f"{block}.conv3.weight" in graph.weights else [stride, 1]
        y = x
        for number, step in enumerate(strides, 1):
            y = conv(y, f"{block}.conv{number}", f"{block}.bn{number}", step)
            y = graph.op("Relu", y) if number < len(strides) else y
        if f"{block}.downsample.0.weight" in graph.weights:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = graph.op("Relu", graph.op("Add", y, x))
    x = graph.op("Flatten", graph.op("GlobalAveragePool", x))
    logits = graph.op("Gemm", x, "fc.weight", "fc.bias", transB=1)
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])
    graph.save(path, [image], logits, [1, 1000])


def write_mobilenet(repository, path):
    """MobileNetV2's layers, with random weights: it is good for timing, and sees nothing."""
    graph, rng = Graph(repository), np.random.default_rng(0)

    def conv(x, inputs, outputs, size, stride=1, groups=1, clip=True):
        shape = outputs, inputs // groups, size, size
        weight = rng.standard_normal(shape, np.float32) * float(np.prod(shape[1:]) ** -0.5)
        scale, shift, mean, variance = rng.uniform(0.5, 1.5, (4, outputs)).astype(np.float32)
        x = graph.op("Conv", x, weight, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        x = graph.op("BatchNormalization", x, scale, shift / 2, mean - 1, variance)
        return graph.op("Clip", x, np.float32(0), np.float32(6)) if clip else x

    x, width = conv("image", 3, 32, 3, stride=2), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = width if outputs == 16 else 6 * width
            y = x if wide == width else conv(x, width, wide, 1)
            y = conv(conv(y, wide, wide, 3, stride, groups=wide), wide, outputs, 1, clip=False)
            x, width = graph.op("Add", x, y) if width == outputs else y, outputs
    x = graph.op("Flatten", graph.op("GlobalAveragePool", conv(x, width, 1280, 1)))
    weight = rng.standard_normal((1000, 1280), np.float32) / 36
    logits = graph.op("Gemm", x, weight, np.zeros(1000, np.float32), transB=1)
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])
    graph.save(path, [image], logits, [1, 1000])


def write_bert(repository, path, heads=12):
    graph = Graph(repository)
    width = graph.weights["bert.embeddings.word_embeddings.weight"].shape[1]

    def dense(x, name):
        product = graph.op("MatMul", x, graph.weights[f"{name}.weight"].T)
        return graph.op("Add", product, f"{name}.bias")

    def norm(x, name):
        old = f"{name}.LayerNorm.gamma" in graph.weights
        parts = [
            f"{name}.LayerNorm.{part}"
            for part in (("gamma", "beta") if old else ("weight", "bias"))
        ]
        return graph.op("LayerNormalization", x, *parts, epsilon=1e-12)

    def by_head(x, name, order):
        x = graph.op("Reshape", dense(x, name), np.int64([1, 128, heads, width // heads]))
        return graph.op("Transpose", x, perm=order)

    table = "bert.embeddings.{}_embeddings.weight".format
    x = graph.op("Gather", table("word"), "input_ids")
    x = graph.op("Add", x, graph.op("Gather", table("token_type"), "token_type_ids"))
    x = norm(graph.op("Add", x, graph.weights[table("position")][:128]), "bert.embeddings")
    hidden = graph.op(
        "Sub", np.float32(1), graph.op("Cast", "attention_mask", to=TensorProto.FLOAT)
    )
    mask = graph.op("Mul", hidden, np.float32(-1e4))
    for layer in (f"bert.encoder.layer.{number}" for number in range(12)):
        query = by_head(x, f"{layer}.attention.self.query", [0, 2, 1, 3])
        key = by_head(x, f"{layer}.attention.self.key", [0, 2, 3, 1])
        value = by_head(x, f"{layer}.attention.self.value", [0, 2, 1, 3])
        scores = graph.op(
            "Mul", graph.op("MatMul", query, key), np.float32((width / heads) ** -0.5)
        )
        y = graph.op("MatMul", graph.op("Softmax", graph.op("Add", scores, mask)), value)
        y = graph.op("Reshape", graph.op("Transpose", y, perm=[0, 2, 1, 3]), np.int64([1, 128, -1]))
        y = dense(y, f"{layer}.attention.output.dense")
        x = norm(graph.op("Add", x, y), f"{layer}.attention.output")
        y = dense(x, f"{layer}.intermediate.dense")
        gate = graph.op(
            "Add", graph.op("Erf", graph.op("Mul", y, np.float32(0.5**0.5))), np.float32(1)
        )
        y = dense(
            graph.op("Mul", graph.op("Mul", y, gate), np.float32(0.5)), f"{layer}.output.dense"
        )
        x = norm(graph.op("Add", x, y), f"{layer}.output")
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, TOKENS[name]) for name in TOKENS
    ]
    graph.save(path, inputs, x, [1, 128, width])


def copy_onnx(repository, path):
    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), path)


MODELS = {
    "resnet18": (write_resnet, "timm/resnet18.a1_in1k", None),
    "resnet50": (write_resnet, "timm/resnet50.a1_in1k", None),
    "mobilenetv2": (write_mobilenet, None, None),
    "minilm": (copy_onnx, "Xenova/all-MiniLM-L6-v2", TOKENS),
    "bert": (write_bert, "google-bert/bert-base-uncased", None),
}


def fetch(name, folder):
    """The ONNX file, and the shapes to give with it."""
    write, repository, shapes = MODELS[name]
    path = Path(folder, f"{name}.onnx")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(repository, path)
    return path, shapes


def example_inputs(name):
    rng = np.random.default_rng(0)
    if "net" in name:
        return {"image": rng.standard_normal((1, 3, 224, 224), np.float32)}
    ones = np.ones((1, 128), np.int64)
    words = rng.integers(1000, 20000, (1, 128))
    return {"input_ids": words, "attention_mask": ones, "token_type_ids": 0 * ones}


async def main(name, seconds, folder):
    path, shapes = fetch(name, folder)
    records = Path(folder, "tuning")
    tasks = await models.extract_tasks(path, input_shapes=shapes)
    print(f"Tuning the {len(tasks)} tasks of {path} for {seconds:g} s")
    await at.tune(tasks, seconds=seconds, records=records)
    library = path.with_suffix(".so")
    report = await models.compile_model(path, library, records=records, input_shapes=shapes)
    print(f"{len(report.tuned)} tasks used a record; outputs are within {report.error:.1e}")
    model, inputs = models.load(library), example_inputs(name)
    model(**inputs)
    start = time.perf_counter()
    (output, *_) = model(**inputs)
    print(f"{output.shape} in {(time.perf_counter() - start) * 1e3:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--folder", default="hub-models")
    asyncio.run(main(**vars(parser.parse_args())))
