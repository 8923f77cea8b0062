"""How each model of the zoo is made. A recipe writes the ONNX file and returns its sample feeds.

The weights are their publishers', except the LSTM's, which are seeded. Both of PyTorch's exporters
are used, since users have files from both.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import torch
import transformers
import zoo_samples
from huggingface_hub import hf_hub_download
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from safetensors.numpy import load_file
from torch.nn import functional

MINILM = "Xenova/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = ["input_ids", "attention_mask"]
TOKEN_AXES = {name: {0: "batch", 1: "sequence"} for name in TOKENS}
MIXED_SIZES = [(224, 224), (160, 160), (192, 256), (256, 192), (240, 320), (127, 211), (384, 288)]


class Positional(torch.nn.Module):
    """A module whose inputs are positional, and whose outputs are `call(module, **inputs)`."""

    def __init__(self, module, names, call):
        super().__init__()
        self.module, self.names, self.call = module, names, call

    def forward(self, *arrays):
        return self.call(self.module, **dict(zip(self.names, arrays, strict=True)))


def export(module, path, feed, outputs, axes=None, dynamo=True, call=None):
    """Export `module`, whose result has the fields `outputs`, with the named `axes` left open."""

    def fields(module, **inputs):
        result = module(**inputs)
        return tuple(result[name] for name in outputs)

    wrapped = Positional(module, [*feed], call or fields).eval()
    options = {"input_names": [*feed], "output_names": outputs, "dynamo": dynamo}
    if dynamo:
        open_axes = tuple((axes or {}).get(name, {}) for name in feed)
        options |= {"dynamic_shapes": axes and (open_axes,), "external_data": False}
    else:
        options |= {"dynamic_axes": axes, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(wrapped, tuple(map(torch.from_numpy, feed.values())), path, **options)


def pretrained(repository, kind=transformers.AutoModel, **options):
    return kind.from_pretrained(repository, dtype=torch.float32, **options).eval()


def published_minilm(file, path):
    shutil.copyfile(hf_hub_download(MINILM, f"onnx/{file}"), path)
    shutil.copyfile(hf_hub_download(MINILM, "tokenizer.json"), path.with_name("tokenizer.json"))
    return zoo_samples.sentence_feeds(MINILM, [*TOKENS, "token_type_ids"])


def convolve(weights, x, name, norm, stride=1):
    """A convolution and its batch norm, which is folded in as exporters fold it."""
    scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
    kernel = weights[f"{name}.weight"] * scale[:, None, None, None]
    outputs, inputs, size, _ = kernel.shape
    groups = outputs if inputs == 1 else 1
    return functional.conv2d(
        x, torch.tensor(kernel), torch.tensor(bias), stride, size // 2, 1, groups
    )


def resnet(weights, image):
    conv = partial(convolve, weights)
    x = functional.max_pool2d(conv(image, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = [1, stride, 1] if f"{block}.conv3.weight" in weights else [stride, 1]
        y = x
        for number, step in enumerate(strides, 1):
            y = conv(y, f"{block}.conv{number}", f"{block}.bn{number}", step)
            y = y.relu() if number < len(strides) else y
        if f"{block}.downsample.0.weight" in weights:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (y + x).relu()
    return x


def mobilenet(weights, image):
    conv, relu6 = partial(convolve, weights), functional.relu6
    x = relu6(conv(image, "conv_stem", "bn1", 2))
    x = relu6(conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
    x = conv(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for block in sorted({key[:10] for key in weights if "conv_pwl" in key}):
        stride = 2 if block[-3:] in ("1.0", "2.0", "3.0", "5.0") else 1
        y = relu6(conv(x, f"{block}.conv_pw", f"{block}.bn1"))
        y = relu6(conv(y, f"{block}.conv_dw", f"{block}.bn2", stride))
        y = conv(y, f"{block}.conv_pwl", f"{block}.bn3")
        x = y if block.endswith(".0") else x + y
    return relu6(conv(x, "conv_head", "bn2"))


def classifier(features, name, path, sizes=None):
    """One of timm's networks. timm itself needs torchvision, whose wheels need PyTorch for CUDA."""
    weights = load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))
    head = "fc" if "fc.weight" in weights else "classifier"
    linear = torch.nn.Linear(*weights[f"{head}.weight"].shape[::-1])
    linear.load_state_dict(
        {key: torch.tensor(weights[f"{head}.{key}"]) for key in ("weight", "bias")}
    )

    def classify(linear, image):
        return linear(functional.adaptive_avg_pool2d(features(weights, image), 1).flatten(1))

    feeds = [{"image": image} for image in zoo_samples.photographs(sizes or [(224, 224)] * 32)]
    axes = sizes and {"image": {0: "batch", 2: "height", 3: "width"}, "logits": {0: "batch"}}
    export(linear, path, feeds[0], ["logits"], axes, dynamo=False, call=classify)
    # Tracing made constant nodes of the weights, where a module's export has initializers.
    model = onnx_ir.load(path)
    LiftConstantsToInitializersPass()(model)
    onnx_ir.save(model, path)
    return feeds


def text_model(repository, path, kind=transformers.AutoModel, output="last_hidden_state", **config):
    feeds = zoo_samples.sentence_feeds(repository, TOKENS)
    # torch.export would fix an axis whose example has size 1.
    pair = {name: np.repeat(array, 2, axis=0) for name, array in feeds[0].items()}
    export(pretrained(repository, kind, **config), path, pair, [output], TOKEN_AXES)
    return feeds


def whisper_encoder(path):
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(zoo_samples.sound(30), sampling_rate=zoo_samples.SAMPLE_RATE)
    feed = {"input_features": np.ascontiguousarray(features["input_features"], np.float32)}
    export(pretrained("openai/whisper-tiny").encoder, path, feed, ["last_hidden_state"])
    return [feed]


def wav2vec2(path):
    feeds = [{"input_values": zoo_samples.sound(seconds)[None]} for seconds in (4, 1, 2.5)]
    module = pretrained("facebook/wav2vec2-base-960h", transformers.AutoModelForCTC)
    axes = {"input_values": {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}}
    export(module, path, feeds[0], ["logits"], axes, dynamo=False)
    return feeds


def dinov2(path):
    feeds = [{"pixel_values": image} for image in zoo_samples.photographs([(224, 224)] * 3)]
    export(pretrained("facebook/dinov2-small"), path, feeds[0], ["last_hidden_state"])
    return feeds


def detr(path):
    """Its backbone is published for timm, so those weights are renamed for transformers' ResNet."""
    repository = "facebook/detr-resnet-50"
    renames = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
        r"\.conv(\d)": lambda match: f".layer.{int(match[1]) - 1}.convolution",
        r"\.bn(\d)": lambda match: f".layer.{int(match[1]) - 1}.normalization",
        r"model\.layer(\d)": lambda match: f"model.encoder.stages.{int(match[1]) - 1}.layers",
    }
    weights = {}
    for name, array in load_file(hf_hub_download(repository, "model.safetensors")).items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = torch.tensor(array)
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    module, loading = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not loading["missing_keys"], loading["missing_keys"]
    feeds = [{"pixel_values": image} for image in zoo_samples.photographs([(320, 416)] * 3)]
    export(module, path, feeds[0], ["logits", "pred_boxes"])
    return feeds


def lstm_tagger(path):
    """Two bidirectional layers over BERT's vocabulary, with seeded weights."""

    def tag(layers, input_ids):
        return layers[2](layers[1](layers[0](input_ids))[0])

    torch.manual_seed(0)
    recurrent = torch.nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
    layers = torch.nn.ModuleList(
        [torch.nn.Embedding(30522, 128), recurrent, torch.nn.Linear(512, 17)]
    )
    feeds = zoo_samples.sentence_feeds(DISTILBERT, ["input_ids"], count=64)
    axes = {"input_ids": {1: "sequence"}, "tags": {1: "sequence"}}
    export(layers, path, feeds[0], ["tags"], axes, False, tag)
    return feeds


def decoder_with_cache(repository, path):
    """One file for the prompt and for each later step, with the names that Optimum gives."""
    module = pretrained(repository, transformers.AutoModelForCausalLM)
    config = module.config
    parts = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]

    def step(module, input_ids, attention_mask, position_ids, **past):
        cache, arrays = transformers.DynamicCache(), [*past.values()]
        for layer, (key, value) in enumerate(zip(arrays[::2], arrays[1::2], strict=True)):
            cache.update(key, value, layer)
        result = module(input_ids, attention_mask, position_ids, past_key_values=cache)
        present = (array for layer in cache.layers for array in (layer.keys, layer.values))
        return result.logits, *present

    shape = 2, config.num_key_value_heads, 5, config.head_dim
    feed = {"input_ids": np.ones((2, 3), np.int64), "attention_mask": np.ones((2, 8), np.int64)}
    feed["position_ids"] = np.int64([[5, 6, 7]] * 2)
    past = {f"past_key_values.{part}": np.zeros(shape, np.float32) for part in parts}
    axes = {name: {0: "batch", 1: "sequence"} for name in feed}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    outputs = ["logits", *(f"present.{part}" for part in parts)]
    export(module, path, feed | past, outputs, axes, call=step)
    return decoder_feeds(repository, path)


def fused_decoder(repository, precision, path):
    """The form from ONNX Runtime's model builder, with GroupQueryAttention and fused norms."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        for name in "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json":
            hf_hub_download(repository, name, local_dir=source)
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        places = ["-i", source, "-o", folder, "-c", folder]
        subprocess.run([*builder, "-p", precision, *places], check=True)
        model = onnx.load(Path(folder, "model.onnx"))
    # The builder leaves a head's width open, though the weights fix it.
    width = transformers.AutoConfig.from_pretrained(repository).head_dim
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == "kv_cache_dim":
                axis.dim_value = width
    onnx.save(model, path)
    return decoder_feeds(repository, path)


def decoder_feeds(repository, path):
    """A prompt of 512 tokens, and a step on each of 128 and 2,047 really cached ones."""
    session, tokens = onnxruntime.InferenceSession(path), zoo_samples.running_text(repository, 2048)
    shutil.copyfile(hf_hub_download(repository, "tokenizer.json"), path.with_name("tokenizer.json"))
    inputs = {arg.name: arg.shape for arg in session.get_inputs()}
    empty = {
        name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
        for name, shape in inputs.items()
        if name.startswith("past_key_values")
    }

    def feed(start, end, cache):
        arrays = {"input_ids": tokens[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
        arrays["position_ids"] = np.arange(start, end)[None]
        return {name: array for name, array in (arrays | cache).items() if name in inputs}

    present = [name.replace("past_key_values", "present") for name in empty]
    cache = dict(zip(empty, session.run(present, feed(0, 2047, empty)), strict=True))
    steps = [
        feed(past, past + 1, {name: array[:, :, :past] for name, array in cache.items()})
        for past in (128, 2047)
    ]
    return [feed(0, 512, empty), *steps]


def static_int8(source, path):
    """The QDQ form from ONNX Runtime's quantiser, with a scale for each output channel."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        feeds = iter(source.samples)

        def get_next(self):
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source.path, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            path,
            Calibration(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
    return source.samples


def four_bits(source, path):
    """MatMulNBits from ONNX Runtime's quantiser: blocks of 32, with products in int8."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
    quantiser = MatMulNBitsQuantizer(onnx.load(source.path), **options)
    quantiser.process()
    onnx.save(quantiser.model.model, path)
    return source.samples


RECIPES = {
    "minilm": partial(published_minilm, "model.onnx"),
    "minilm_int8": partial(published_minilm, "model_quantized.onnx"),
    "resnet18": partial(classifier, resnet, "resnet18.a1_in1k"),
    "resnet18_open": partial(classifier, resnet, "resnet18.a1_in1k", sizes=MIXED_SIZES),
    "resnet50": partial(classifier, resnet, "resnet50.a1_in1k"),
    "mobilenetv2": partial(classifier, mobilenet, "mobilenetv2_100.ra_in1k"),
    "distilbert": partial(text_model, DISTILBERT),
    "distilgpt2": partial(
        text_model,
        "distilbert/distilgpt2",
        kind=transformers.AutoModelForCausalLM,
        output="logits",
        use_cache=False,
    ),
    "t5_encoder": partial(text_model, "google-t5/t5-small", kind=transformers.T5EncoderModel),
    "whisper_encoder": whisper_encoder,
    "wav2vec2": wav2vec2,
    "dinov2": dinov2,
    "detr": detr,
    "lstm": lstm_tagger,
    "smollm2": partial(decoder_with_cache, SMOLLM2),
    "smollm2_fused": partial(fused_decoder, SMOLLM2, "fp32"),
    "smollm2_fused_q4": partial(fused_decoder, SMOLLM2, "int4"),
}
QUANTISED = {
    "resnet18_qdq": (static_int8, "resnet18"),
    "resnet50_qdq": (static_int8, "resnet50"),
    "mobilenetv2_qdq": (static_int8, "mobilenetv2"),
    "smollm2_q4": (four_bits, "smollm2"),
}
"""Each quantised model's recipe, and the float model that the recipe is given."""
