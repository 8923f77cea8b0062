"""Programs of `torch.export`, against PyTorch. Exporting is slow, so cases share programs."""

import numpy as np
import pytest

from aiotune import InputError
from aiotune.models.importers.model import read_model
from aiotune.models.importers.torch_file import TorchReference, save_program
from tests.models.compiling import compile_onnx

torch = pytest.importorskip("torch")
nn, F, Dim = torch.nn, torch.nn.functional, torch.export.Dim
pytestmark = pytest.mark.filterwarnings(
    "ignore:::torch", "ignore:The tensor attributes", "ignore:::copyreg", "ignore:::transformers"
)


class Function(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(modules)

    def forward(self, x, ids=None):
        return self.function(x, ids, **self.parts)


@pytest.fixture
def export(tmp_path):
    torch.manual_seed(0)

    def save(module, *args, dynamic_shapes=None, **kwargs):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
        save_program(program, tmp_path / "model.pt2")
        return tmp_path / "model.pt2"

    return save


def assert_same(outputs, expected, names=None):
    for at, (got, wanted) in enumerate(zip(outputs, expected, strict=True)):
        wanted = wanted.detach().numpy() if isinstance(wanted, torch.Tensor) else wanted
        label = names[at] if names else f"output {at}"
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, err_msg=label, strict=True)


def assigned(x):
    y = x.clone()
    y[:, 1:3, ::2] = 7.0
    return y


EVERYDAY = {
    "true division of integers": lambda x, ids: ids.cumsum(-1) / 4,
    "floor division": lambda x, ids: (ids - 3) // 2,
    "truncated division": lambda x, ids: torch.div(ids - 3, 2, rounding_mode="trunc"),
    "remainder of integers": lambda x, ids: (ids - 3) % 4,
    "remainder of floats": lambda x, ids: x % 0.7,
    "type promotion": lambda x, ids: ids * 0.5 + (ids > 2),
    "round": lambda x, ids: (ids * 0.5).round(),
    "power": lambda x, ids: x**3 + 2**x,
    "clamp": lambda x, ids: x.clamp(min=-0.3) + x.clamp(-1, 0.5),
    "gelu": lambda x, ids: F.gelu(x) + F.gelu(x, approximate="tanh"),
    "activations": lambda x, ids: F.silu(x) + F.mish(x) + F.hardswish(x) + F.elu(x),
    "softplus": lambda x, ids: F.softplus(x * 30, beta=2),
    "glu": lambda x, ids: F.glu(x, 1),
    "log_softmax": lambda x, ids: x.log_softmax(1),
    "variance": lambda x, ids: x.var(-1) + x.std(-2, unbiased=False),
    "logsumexp": lambda x, ids: x.logsumexp((1, 2)),
    "argmax": lambda x, ids: x.argmax(1) + x.min(1).indices,
    "any": lambda x, ids: (x > 2).any(-1),
    "normalize": lambda x, ids: F.normalize(x, dim=1),
    "layer_norm": lambda x, ids: F.layer_norm(x, (6, 6)) + F.rms_norm(x, (6,), eps=1e-6),
    "group_norm": lambda x, ids: F.group_norm(x, 2) + F.instance_norm(x),
    "masked_fill": lambda x, ids: x.masked_fill(ids[:, None, None] > 2, -5.0),
    "tril": lambda x, ids: x.tril(-1),
    "einsum": lambda x, ids: torch.einsum("bcij,bdij->bcd", x, x),
    "attention": lambda x, ids: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "bilinear": lambda x, ids: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "nearest": lambda x, ids: F.interpolate(x, size=(9, 4)),
    "max_pool": lambda x, ids: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "avg_pool": lambda x, ids: F.avg_pool2d(x, 3, 2, 1),
    "adaptive_avg_pool": lambda x, ids: F.adaptive_avg_pool2d(x, (2, 3)),
    "pixel_shuffle": lambda x, ids: F.pixel_shuffle(x, 2),
    "pad": lambda x, ids: F.pad(F.pad(x, (1, 2, 0, 1), "reflect"), (-1, 2), value=3),
    "roll and flip": lambda x, ids: x.roll(2, -1).flip(1),
    "chunk": lambda x, ids: torch.stack(x.chunk(4, -1), 1),
    "cat onto nothing": lambda x, ids: torch.cat([torch.tensor([]), x], dim=-2),
    "repeat": lambda x, ids: x.repeat_interleave(2, 1) + x.repeat(1, 2, 1, 1),
    "gather": lambda x, ids: x[:, 0, 0].gather(1, ids),
    "indexing": lambda x, ids: x[:, :, ids[0], ids[1]],
    "one_hot": lambda x, ids: F.one_hot(ids, 6),
    "assignment": lambda x, ids: assigned(x),
    "topk": lambda x, ids: x.topk(2).indices,
    "sort": lambda x, ids: x.sort(1, descending=True).values,
}


def test_everyday_operations(export):
    def run_all(x, ids, deconv, lstm, norm):
        results = [operation(x, ids) for operation in EVERYDAY.values()]
        return [*results, deconv(x), lstm(x[0])[0], norm(x)]

    deconv = nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1)
    module = Function(run_all, deconv=deconv, lstm=nn.LSTM(6, 5), norm=nn.BatchNorm2d(4)).eval()
    x, ids = torch.randn(2, 4, 6, 6), torch.randint(0, 6, (2, 6))
    path, names = export(module, x, ids), [*EVERYDAY, *module.parts]
    assert_same(compile_onnx(path)(x=x.numpy(), ids=ids.numpy()), module(x, ids), names)
    reference = TorchReference(path)
    assert_same(reference.run(reference.example_feed), module(x, ids), names)


def test_names_follow_the_signature_and_sizes_keep_their_range(export):
    def function(x, ids):
        y = x.relu()
        return {"first": y, "nothing": None, "again": y, "same": x}

    rows = {"x": {0: Dim("rows", max=9)}, "ids": None}
    path = export(Function(function), torch.ones(3, 4), None, dynamic_shapes=rows)
    compiled = compile_onnx(path)
    assert list(compiled.model.inputs) == ["x"]
    assert list(compiled.model.outputs) == ["relu", "relu_", "x_"]
    for x in (torch.randn(1, 4), torch.randn(9, 4)):
        assert_same(compiled(x=x.numpy()), [x.relu(), x.relu(), x])
        assert_same(TorchReference(path).run({"x": x.numpy()}), [x.relu(), x.relu(), x])
    with pytest.raises(InputError, match="9 or less"):
        compiled(x=np.ones((10, 4), np.float32))
    assert read_model(path, {"x": [5, 4]}).graph.inputs["x"].shape == (5, 4)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, ids, norm: norm.running_var.add_(x[0]) * 2, "its buffer .*running_var.*eval"),
        (lambda x, ids, norm: x.add_(1) * 2, "its input 'x' in place"),
    ],
)
def test_a_program_that_changes_state_is_refused(export, function, reason):
    with pytest.raises(InputError, match=reason):
        read_model(export(Function(function, norm=nn.BatchNorm1d(4)), torch.ones(3, 4)))


def test_bad_programs_and_shapes(export):
    path = export(nn.ReLU(), torch.ones(3))
    with pytest.raises(InputError, match="shapes were fixed when it was exported"):
        read_model(path, {"input": [4]})
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"not a torch\.export program, or is cut short"):
        read_model(path)


SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}


def test_an_encoder_of_transformers_with_open_sizes(export):
    transformers = pytest.importorskip("transformers")
    bert = transformers.BertModel(transformers.BertConfig(**SMALL, num_attention_heads=2)).eval()

    def feed(batch, length):
        mask = torch.arange(length) <= torch.randint(0, length, (batch, 1))
        return {"input_ids": torch.randint(0, 50, (batch, length)), "attention_mask": mask.long()}

    sides = {0: Dim("batch"), 1: Dim("length", max=512)}
    compiled = compile_onnx(export(bert, **feed(2, 7), dynamic_shapes=[sides, sides]))
    assert not compiled.fallback
    for given in (feed(1, 1), feed(3, 21)):
        outputs = compiled({name: value.numpy() for name, value in given.items()})
        assert_same(outputs, bert(**given).to_tuple())


def test_a_decoder_with_a_cache_loads_where_its_classes_are_unknown(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    register_dynamic_cache_export_support()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMALL, num_attention_heads=4, num_key_value_heads=2)
    llama = transformers.LlamaForCausalLM(config).eval()
    ids = torch.randint(0, 50, (1, 7))

    def arguments():
        with torch.no_grad():
            cache = llama(ids[:, :5]).past_key_values
        return {"input_ids": ids[:, 5:], "past_key_values": cache, "use_cache": True}

    torch.export.save(torch.export.export(llama, (), arguments()), path := tmp_path / "llama.pt2")
    known_classes = torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    for name in [name for name in known_classes if name.startswith("transformers")]:
        monkeypatch.delitem(known_classes, name)
    compiled, given = compile_onnx(path), arguments()
    layer = given["past_key_values"].layers[0]
    arrays = [x.numpy() for x in (given["input_ids"], layer.keys, layer.values)]
    feed = dict(zip(compiled.model.inputs, arrays, strict=True))
    logits = llama(**given).logits
    assert not compiled.fallback
    assert_same(compiled(feed), [logits, layer.keys, layer.values])
    assert_same(TorchReference(path).run(feed), [logits, layer.keys, layer.values])
