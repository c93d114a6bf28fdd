"""What several test files share."""

import copy
import functools
import textwrap

import torch
from torch import nn

import qcompile
from qcompile import ops
from qcompile.formats import inputs, transforms
from qcompile.formats.format import PER_ROW_SCHEMES, Format
from qcompile.formats.packed import PackedWeight
from qcompile.kernels.fusion import Epilogue
from qcompile.testing import assert_matches, graph_diff, tolerance, twin_of

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
KERNEL_DTYPES = [torch.float16, torch.float32] + [torch.bfloat16] * (DEVICE.type == "cuda")  # wrong in the interpreter
HADAMARD = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 4)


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

    def forward(self, *given):
        return self.body(self, *given)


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


def check_fused(x, formats, with_bias=False, norm=None, activation=None, gate=None, adds=False, repeats=1):
    """`fused_linear` against the separate ops in float32, and against itself."""
    weights, widths = [random_weight(fmt) for fmt in formats], [fmt.N for fmt in formats]
    shared = {name: weights[0].parts[name] for name in transforms.input_parts(formats[0])}
    weights, columns = [PackedWeight(each.format, each.parts | shared) for each in weights], shared.get("column_scale")
    biases = [randn(N, dtype=x.dtype) for N in widths if with_bias]
    residual = randn(*x.shape[:-1], widths[0] if gate is None else sum(widths) // 2, dtype=x.dtype) if adds else None
    epilogue = Epilogue(activation, gate, residual)
    named = epilogue._asdict() | (norm._asdict() if norm else {})
    named["norm"] = named.pop("kind", None)
    parts, texts = [part for weight in weights for part in weight.tensors], [fmt.text for fmt in formats]
    runs = [ops.fused_linear(x, parts, texts, biases, **named) for _ in range(1 + repeats)]

    rows, factor = norm.apply(x.float()) if norm else x.float(), 1 if columns is None else columns.float()
    mixing = torch.eye(x.shape[-1] // 16, device=x.device).kron(HADAMARD.to(x.device) / 4) if formats[0].mixed else None
    rows = inputs.rounded(rows * factor if mixing is None else rows * factor @ mixing, formats[0].input_dtype)
    rows = (rows if mixing is None else rows @ mixing) / factor
    products = [rows @ weight.dequantize().T + (biases[i] if biases else 0) for i, weight in enumerate(weights)]
    # Tensor cores sum e4m3 products in few bits, and a norm's last bit can tip an input to the next code.
    coarse = formats[0].grid == "e4m3" or (norm and formats[0].input_dtype)
    allowed = tolerance(torch.bfloat16 if coarse else x.dtype, "cuda", layers=1 + bool(norm) + 2 * bool(activation))
    for exact, y, *again in zip(epilogue.apply(products), *runs, strict=True):
        assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, x.dtype, True)
        assert relative_error(y, exact) < allowed
        assert all(torch.equal(y, each) for each in again)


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


def assert_same(found, expected):
    """Two models hold the same bits, on whatever devices."""

    def canonical(model):
        packed, cpu = formats(model), torch.device("cpu")
        return {
            name: each.packed.to(cpu, "canonical").parts if name in packed else each.cpu()
            for name, each in model.state_dict().items()
        }

    assert formats(found) == formats(expected)
    torch.testing.assert_close(canonical(found), canonical(expected), rtol=0, atol=0)


def stream_words(rows, bits):
    """Each row as one stream of bits, lowest first, in int32 words."""
    count = -(-rows.shape[1] * bits // 32)
    streams = (sum(int(each) << bits * i for i, each in enumerate(row)) for row in rows.tolist())
    return torch.tensor([[stream >> 32 * i & 2**32 - 1 for i in range(count)] for stream in streams]).int()


def scheme_format(scheme, N, K, group_size=128, layout="tiled"):
    return Format.of(scheme, N, K, -1 if scheme in PER_ROW_SCHEMES else group_size, layout)


def random_weight(fmt: Format, device=DEVICE) -> PackedWeight:
    """Every code, zero point and transform drawn at random, over its whole range."""
    top, core = 2**fmt.bits, fmt.core
    codes = torch.randint(top, (core.N, core.K), dtype=torch.uint8)
    scale = ((torch.rand(core.N, core.groups) + 0.5) / top).to(fmt.scale_dtype)
    zero_point = (torch.rand(core.N, core.groups) * top).to(fmt.zero_dtype)
    extra = {}
    if fmt.is_e4m3:
        codes, zero_point = torch.where(codes % 128 == 127, 0, codes), zero_point * 0  # those two are NaN
    elif fmt.is_plain_bytes:
        zero_point.fill_(128)
    elif fmt.grid == "sparse":  # often with all that a run keeps in one half of it, and at times with fewer
        runs = (core.N, -(-core.K // 32), 2)
        ranks = (torch.rand(*runs, 16) + torch.rand(*runs, 1)).flatten(2).argsort().argsort()
        codes[(ranks >= torch.randint(14, 30, (*runs[:2], 1)).clamp(max=16)).flatten(1)[:, : core.K]] = 16
    elif fmt.grid == "stepped":
        extra["unit"] = torch.randint(8, 16, (fmt.N,)) / 2048
        most = torch.minimum(128 // zero_point.int().clamp(min=1), 127 // (15 - zero_point.int()).clamp(min=1))
        scale = ((torch.rand(most.shape) * most).floor().add(1) * extra["unit"][:, None]).bfloat16()
    for name, spec in transforms.specs(fmt).items():
        if name == "permutation":
            extra[name] = torch.randperm(fmt.K, dtype=torch.int32)
        elif name.endswith("rotation"):
            extra[name] = torch.linalg.qr(torch.randn(spec.shape)).Q.contiguous()
        else:
            extra[name] = ((torch.rand(spec.shape) + 0.5) * torch.randn(spec.shape).sign()).to(spec.dtype)
    return PackedWeight.build(fmt, device, lambda rows: (codes[rows], scale[rows], zero_point[rows]), **extra)
