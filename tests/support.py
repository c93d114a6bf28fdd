"""What several test files share."""

import copy
import textwrap

import torch
from torch import nn

import qcompile
from qcompile.formats import transforms
from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight
from qcompile.testing import assert_matches, graph_diff, twin_of

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
KERNEL_DTYPES = [torch.float16, torch.float32] + [torch.bfloat16] * (DEVICE.type == "cuda")  # wrong in the interpreter


class Function(nn.Module):
    """`Function(lambda m, x: x @ m.w, w=(64, 128))`: a shape becomes a parameter, a tensor a buffer."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            if isinstance(member, tuple):
                setattr(self, name, nn.Parameter(torch.randn(member) / 8))
            elif isinstance(member, torch.Tensor):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def mlp(width=128, hidden=256):
    return nn.Sequential(nn.Linear(width, hidden), nn.Linear(hidden, width)).to(DEVICE)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def tiny_llama(dtype=torch.float32, family="Llama", **changes):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 320}
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = getattr(transformers, f"{family}Config")(**sizes | heads | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(DEVICE).eval()


def compiled(model, **arguments):
    return torch.compile(model, backend="qcompile", **arguments)


def quantized(model, example=None, **options):
    return qcompile.quantize(copy.deepcopy(model), example, **options)


def relative_error(found, expected):
    return float((found.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def assert_diff(model, example, of, expected, **options):
    assert graph_diff(model, example, of, **options) == textwrap.dedent(expected).strip()


def assert_rewrite_matches_twin(model, example, layers=1, **options):
    twin = twin_of(model, example, **options)
    assert_matches(twin, qcompile.rewrite(model, example, **options), example, layers)
    assert_matches(twin, quantized(model, example, **options), example, layers)


def reasons(model, example=None, **options):
    return {row.name: row.reason for row in qcompile.explain(model, example, **options).weights if row.reason}


def formats(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: p.format.label for name, p in named if isinstance(p, qcompile.QuantizedWeight)}


def random_weight(fmt: Format, device=DEVICE) -> PackedWeight:
    """Every code, zero point and transform drawn at random, over its whole range."""
    top = 2**fmt.bits
    codes = torch.randint(top, (fmt.N, fmt.K), dtype=torch.uint8)
    scale = ((torch.rand(fmt.N, fmt.groups) + 0.5) / top).to(fmt.scale_dtype)
    zero_point = (torch.rand(fmt.N, fmt.groups) * top).to(fmt.zero_dtype)
    extra = {}
    for name, spec in transforms.specs(fmt).items():
        if name == "permutation":
            extra[name] = torch.randperm(fmt.K, dtype=torch.int32)
        elif name.endswith("rotation"):
            extra[name] = torch.linalg.qr(torch.randn(spec.shape)).Q.contiguous()
        else:
            extra[name] = (torch.rand(spec.shape) + 0.5) * torch.randn(spec.shape).sign()
    return PackedWeight.build(fmt, device, lambda rows: (codes[rows], scale[rows], zero_point[rows]), **extra)
