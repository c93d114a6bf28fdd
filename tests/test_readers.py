"""Each foreign format, from tensors that are written here value by value, in plain Python."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import qcompile
from qcompile.formats.families.lattice import short_points
from qcompile.formats.families.table import TABLES
from qcompile.testing import tolerance
from support import DEVICE, Function, randn, relative_error, stream_words

N, K = 32, 64
GROUP = torch.arange(K) // 32


def codes(top, *shape):
    return torch.randint(top, shape or (N, K))


def scales(*shape):
    return (torch.rand(shape) / 8 + 0.01).half()


def gptq(bits=4, version="gptq", act_order=False, group_size=32):
    groups = (GROUP[torch.randperm(K)] if act_order else GROUP) * (group_size > 0)
    q, z, s = codes(2**bits), codes(2**bits, int(groups.max()) + 1, N), scales(int(groups.max()) + 1, N)
    zeros = stream_words(z, bits)
    if version == "gptq":  # as gptqmodel writes a zero point of 0
        zeros = stream_words((z - 1) % 8, 3) if bits == 3 else (zeros.long() - (2**32 - 1) // (2**bits - 1)).int()
    tensors = {"qweight": stream_words(q, bits).T, "qzeros": zeros, "scales": s, "g_idx": groups.int()}
    stated = {
        "bits": bits,
        "group_size": group_size,
        "checkpoint_format": version,
        "meta": {"quantizer": ["gptqmodel"]},
    }
    return tensors, {"quant_method": "gptq"} | stated, (q - z[groups].T) * s[groups].T.float()


def awq():
    q, z, s = codes(16), codes(16, 2, N), scales(2, N)
    order = [8 * word + i for word in range(N // 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    tensors = {"qweight": stream_words(q.T[:, order], 4), "qzeros": stream_words(z[:, order], 4), "scales": s}
    return tensors, {"quant_method": "awq", "group_size": 32, "version": "GEMM"}, (q - z[GROUP].T) * s[GROUP].T.float()


def compressed(layout, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": f"{layout}-quantized", "config_groups": {"a": group}}


def packed(bits, zeros):
    groups = GROUP[torch.randperm(K)]
    q, z, s = codes(2**bits), codes(2**bits, N, 2) if zeros else torch.full((N, 2), 2 ** (bits - 1)), scales(N, 2)
    tensors = {"weight_packed": stream_words(q, bits), "weight_shape": torch.tensor([N, K]), "weight_scale": s}
    tensors["weight_g_idx"] = groups.int()
    if zeros:
        tensors["weight_zero_point"] = stream_words(z.T, bits).T if zeros == "packed" else (z - 2 ** (bits - 1)).char()
    stated = compressed("pack", num_bits=bits, strategy="group", group_size=32, symmetric=not zeros)
    return tensors, stated, (q - z[:, groups]) * s[:, groups].float()


def eight_bits(kind, strategy, rounds):
    q = (codes(256) - 128).char() if kind == "int" else (torch.randn(N, K) * 50).to(torch.float8_e4m3fn)
    s = scales(*{"tensor": (1,), "channel": (N, 1), "block": (2, 2)}[strategy])
    stated = {"type": kind, "num_bits": 8}
    full = s.repeat_interleave(16, 0)[:, GROUP] if strategy == "block" else s
    settings = compressed(kind, stated if rounds else None, **stated, strategy=strategy, block_structure=[16, 32])
    return {"weight": q, "weight_scale": s}, settings, q.float() * full.float()


def block_fp8():
    q, exponents = (torch.randn(N, K) * 50).to(torch.float8_e4m3fn), codes(5, 2, 2) + 120
    expected = q.float() * 2.0 ** (exponents - 127).repeat_interleave(20, 0)[:N, GROUP]
    tensors = {"weight": q, "weight_scale_inv": exponents.byte().view(torch.float8_e8m0fnu)}
    return tensors, {"quant_method": "fp8", "weight_block_size": [20, 32]}, expected


def e2m1(kind):
    q = codes(16)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[q % 8] * (1 - 2 * (q // 8))
    tensors = {"weight_packed": (q[:, ::2] + 16 * q[:, 1::2]).byte()}
    if kind == "mx":
        tensors["weight_scale"] = (codes(9, N, 2) + 118).byte()
        return tensors, compressed("mxfp4-pack"), values * 2.0 ** (tensors["weight_scale"][:, GROUP] - 127.0)
    tensors |= {
        "weight_scale": (scales(N, 4) * 99).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([77.0]),
    }
    return tensors, compressed("nvfp4-pack"), values * tensors["weight_scale"].float().repeat_interleave(16, 1) / 77


def bitsandbytes(grid, block, nested, storage):
    q, blocks, table = codes(16).flatten(), -(-N * K // block), torch.tensor(TABLES[grid])
    state, absmax = {"quant_type": grid, "blocksize": block, "shape": [N, K]}, scales(blocks).float()
    tensors = {"weight": (16 * q[::2] + q[1::2]).byte().view(storage)[:, None], "weight.absmax": absmax}
    if nested:
        inner, outer, levels = codes(256, blocks), torch.rand(-(-blocks // 4)), torch.rand(256) / 8
        state |= {"nested_blocksize": 4, "nested_offset": 0.03}
        tensors |= {"weight.absmax": inner.byte(), "weight.nested_absmax": outer, "weight.nested_quant_map": levels}
        absmax = levels[inner] * outer[torch.arange(blocks) // 4] + 0.03
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    tensors |= {"weight.quant_map": table, f"weight.quant_state.bitsandbytes__{grid}": text}
    return tensors, "bitsandbytes", (table[q] * absmax[torch.arange(N * K) // block]).view(N, K)


def llm_int8():
    q, peaks = codes(255) - 127, torch.rand(N)
    tensors = {"weight": q.char(), "SCB": peaks, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, "bitsandbytes", q * peaks[:, None] / 127


def rotation(factor, width):
    size = width // len(factor)
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]) / size**0.5
    return torch.kron(factor.float().contiguous(), hadamard)


def lattice(bits, rows, columns, residual, order):
    first, second = codes(2**16, rows, columns // 8), codes(2 ** (8 * bits - 16), rows, columns // 8)
    book = qcompile.e8p_codebook(order)
    rest = 0 if bits == 2 else residual * (book if bits == 4 else short_points(torch.device("cpu")))[second]
    return first, second, (book[first] + rest).flatten(1)


CODEBOOKS = {2: "E8P12", 3: "E8P12RVQ3B", 4: "E8P12RVQ4B"}


def quip_for_all(bits, rows=48, stored=True):
    padded = rows if stored else 64
    first, second, core = lattice(bits, padded, K, -1, [7, 5, 6, 4, 3, 1, 2, 0])
    words = stream_words(first << 8 * bits - 16 | second, 8 * bits)
    factor, size = torch.linalg.qr(torch.randn(3, 3)).Q.half() if stored else torch.ones(1, 1), scales(padded)
    tensors = {"Qidxs": words.view(torch.int16) if bits == 2 else words, "Wscale": size, "weight": torch.zeros(())}
    tensors |= {"SU": torch.randn(K).half(), "SV": torch.randn(rows).half()} | ({"had_right": factor} if stored else {})
    whole = rotation(factor, padded) @ (size[:, None] * core) @ rotation(torch.ones(1, 1), K).T
    stated = {"quant_method": "QUiP", "codebook": CODEBOOKS[bits], "opt_resid_scale": -1, "use_rand": stored}
    return tensors, stated, tensors["SV"][:, None] * whole[:rows] * tensors["SU"]


def tiled(code):
    rows, words = len(code), []
    for a, d, u, v in torch.cartesian_prod(*map(torch.arange, (rows // 16, code.shape[1] // 8, 8, 4))).tolist():
        word = 0
        for t in range(4):
            each = int(code[16 * a + 2 * u + t % 2, 8 * d + 2 * v + t // 2])
            word |= (each >> 8) << 8 * t | sum((each >> bit & 1) << 32 + 4 * bit + t for bit in range(8))
        words.append(word - (word >> 63 << 64))
    return torch.tensor(words).view(rows, -1)


def quip_sharp(bits, rows=N, factor=None):
    first, second, core = lattice(bits, rows, K, 1 / 3, [0, 4, 1, 5, 2, 6, 3, 7])
    rest = [] if bits == 2 else [tiled(second) if bits == 4 else second.byte().view(torch.int64)]
    tensors = {"Qidxs": torch.cat([tiled(first), *rest], 1), "SU": torch.randn(K), "SV": torch.randn(rows)}
    tensors |= {"Wscale": torch.tensor(0.07), "codebook_id": torch.tensor(7), "scaleWH": torch.rand(K) + 0.5}
    whole = rotation(torch.ones(1, 1) if factor is None else factor, rows) @ core @ rotation(torch.ones(1, 1), K).T
    stated = {"quant_method": "quip-sharp", "codebook": CODEBOOKS[bits], "codebook_version": int(bits == 2)}
    stated |= {"resid_scale_override": 3, "rescale_WH": True}
    return tensors, stated, tensors["SV"][:, None] * 0.07 * whole * tensors["SU"] / tensors["scaleWH"]


def int4matmul(bits, groups, name="quantized_weights", zeros="codes", exponents=False):
    q, s, z = codes(2**bits), scales(groups, N), (torch.rand(groups, N) * 3).half()
    s = s * (1 - 2 * codes(2, groups, N) * exponents)
    scale, zero = (each[GROUP * (groups - 1)].T.float() for each in (s, z))
    powers = (1 - 2 * (q >> bits - 1)) * 2.0 ** (q % 2 ** (bits - 1)) * scale.abs() + zero
    plain = (q - zero) * scale if zeros == "codes" else q * scale - zero
    tensors = {name: stream_words(q, bits).T, "scales": s.squeeze(0), "zeros": z.squeeze(0)}
    return tensors, {"quant_method": "int4matmul", "zeros": zeros}, plain.where(scale >= 0, powers)


def sparse():
    tensors, stated, _ = int4matmul(4, 2)
    q, kept = codes(16), (torch.rand(N, 2, 32).argsort() < 16).flatten(1)
    tensors |= {"quantized_weights": stream_words(q[kept].view(N, -1), 4).T, "quantized_mask": stream_words(kept, 1).T}
    return tensors, stated, (q - tensors["zeros"][GROUP].T.float()) * tensors["scales"][GROUP].T * kept


def mlnet(bits):
    q, z, s = codes(2**bits), codes(2**bits, N), 1 / scales(N).float()
    halves = {"4bit_weight": q.flatten().chunk(2), "zeroPoint": z.chunk(2)}
    four = {name: (16 * high + low).byte().view(torch.int8) for name, (high, low) in halves.items()}
    tensors = four if bits == 4 else {"8bit_weight": (q - 128).char(), "zeroPoint": (z - 128).char()}
    return tensors | {"scale": s}, "mlnet", (q - z[:, None]) / s[:, None]


def switchback(count):
    q, peak = codes(255) - 127, torch.rand(count)
    return {"W_int8": q.char(), "state_W": peak}, "switchback", q * peak[:, None] / 127


CASES = [
    *((gptq, bits, version) for bits in (2, 3, 4, 8) for version in ("gptq", "gptq_v2")),
    *[(gptq, 4, "gptq", True), (gptq, 3, "gptq", False, -1), (awq,)],
    *[(packed, 4, None), (packed, 4, "packed"), (packed, 8, "packed"), (packed, 4, "int8")],
    *[
        (eight_bits, "int", "channel", True),
        (eight_bits, "int", "tensor", False),
        (eight_bits, "float", "tensor", True),
    ],
    *[
        (eight_bits, "float", "channel", False),
        (eight_bits, "float", "block", True),
        (block_fp8,),
        (e2m1, "mx"),
        (e2m1, "nv"),
    ],
    *[(bitsandbytes, "nf4", 64, False, torch.uint8), (bitsandbytes, "fp4", 96, True, torch.bfloat16), (llm_int8,)],
    *((dialect, bits) for dialect in (quip_for_all, quip_sharp) for bits in (2, 3, 4)),
    *[
        (quip_for_all, 2, 42, False),
        (int4matmul, 2, 2),
        (int4matmul, 3, 1),
        (int4matmul, 4, 2, "qweight", "scaled"),
        (sparse,),
    ],
    *[(int4matmul, 4, 2, "qweight", "codes", True), (mlnet, 4), (mlnet, 8), (switchback, 1), (switchback, N)],
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join([case[0].__name__, *map(str, case[1:])]))


@every_case
def test_a_layer_is_read_without_loss_and_runs_and_saves(case, tmp_path):
    tensors, stated, expected = case[0](*case[1:])
    layer = nn.Linear(*expected.shape[::-1], bias=False, device="meta")
    qcompile.load(tensors, model=layer, format=stated, device=DEVICE)
    torch.testing.assert_close(layer.weight.dequantize().cpu(), expected, rtol=1e-5, atol=1e-5)
    x = randn(3, K)
    assert relative_error(layer(x), qcompile.dequantize(layer)(x)) < tolerance(torch.bfloat16, DEVICE)
    alone = qcompile.weight_from_tensors(tensors, expected.shape, stated, dtype=torch.float32)
    torch.testing.assert_close(alone.dequantize(), expected, rtol=1e-5, atol=1e-5)
    in_tiles = alone.packed.to(DEVICE, "tiled")
    torch.testing.assert_close(
        qcompile.ops.dequantize(in_tiles.tensors, in_tiles.format.text, torch.float32).cpu(),
        expected,
        rtol=1e-5,
        atol=1e-5,
    )
    qcompile.save(layer, tmp_path)
    assert torch.equal(
        qcompile.load(tmp_path, model=nn.Linear(K, len(expected), bias=False), device=DEVICE)(x), layer(x)
    )


def test_gptq_words_worked_out_by_hand():
    """Outputs 0 and 1 have the zero points 0 and 5, which version 1 stores with a borrow between them."""
    tensors = {
        "qweight": torch.tensor([[0x76543210, 0x0000000F, *[0] * 6]], dtype=torch.int32),
        "qzeros": torch.tensor([[0x0000003F]], dtype=torch.int32),
        "scales": torch.full((1, 8), 0.5).half(),
    }
    stated = {"quant_method": "gptq", "bits": 4, "group_size": -1}
    with pytest.warns(UserWarning, match="may have lost zero points"):
        found = qcompile.weight_from_tensors(tensors, (8, 8), stated).dequantize()
    assert found[:3, :3].tolist() == [[0, 0.5, 1], [5, -2.5, -2.5], [-0.5] * 3]


def test_gptq_dynamic_overrides_and_groups_by_name_pattern_and_class():
    model = nn.Sequential(*(nn.Linear(K, N, bias=False) for _ in range(3)))
    layers = [gptq(4), gptq(8, group_size=-1), ({"weight": torch.ones(N, K)}, None, torch.ones(N, K))]
    stated = layers[0][1] | {"dynamic": {"-:2": {}, "+:1": {"bits": 8, "group_size": -1}}}
    others = [packed(4, None), packed(8, "packed"), eight_bits("int", "channel", False)]
    groups = {
        target: each["config_groups"]["a"] | {"targets": [target], "format": each["format"]}
        for target, (_, each, _) in zip(["Linear", "re:[12]", "2"], others, strict=True)
    }
    for cases, format in (
        (layers, stated),
        (others, others[0][1] | {"format": "mixed-precision", "config_groups": groups}),
    ):
        state = {f"{i}.{name}": each for i, case in enumerate(cases) for name, each in case[0].items()}
        found = qcompile.dequantize(qcompile.load(state, model=model, format=format))
        assert all(torch.allclose(layer.weight, case[2]) for layer, case in zip(found, cases, strict=True))


def test_quip_sharps_fused_projections_need_the_authors_table(tmp_path):
    squares = {i * i % 11 for i in range(11)}
    table = torch.tensor(
        [[1.0] * 12] + [[-1.0] + [1.0 if (j - i) % 11 in squares else -1.0 for j in range(11)] for i in range(11)]
    )
    tensors, stated, expected = quip_sharp(2, 96, table / 12**0.5)
    state = {f"qkv_proj.{name}": each for name, each in (tensors | {"fuse_scales": torch.tensor([1.0, 2, 3])}).items()}
    heights = {"q_proj": 64, "k_proj": 16, "v_proj": 16}
    model = Function(None, **{name: nn.Linear(K, rows, bias=False) for name, rows in heights.items()})
    with pytest.raises(qcompile.CheckpointError, match="Hadamard table of order 12"):
        qcompile.load(state, model=model, format=stated)
    save_file({"12": table}, tmp_path / "tables.safetensors")
    qcompile.load(state, model=model, format=stated, hadamard_tables=tmp_path / "tables.safetensors")
    x = torch.randn(2, K)
    for i, (name, rows) in enumerate(zip(heights, expected.split([64, 16, 16]), strict=True), 1):
        assert relative_error(getattr(model, name)(x), x @ rows.T * i) < 1e-5


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (gptq, {"checkpoint_format": "marlin"}, "checkpoint_format='marlin' is not read"),
        (gptq, {"pack_dtype": "int16"}, "pack_dtype='int16' is not read"),
        (gptq, {"bits": 5}, "bits=5 is not read"),
        (gptq, {"bits": 8}, r"qweight: expected int32 \[16, 32\], found int32 \[8, 32\]"),
        (gptq, {"quant_method": "hqq"}, "the format 'hqq' is not read"),
        (gptq, {"g_idx": torch.full((K,), 2).int()}, "g_idx: expected groups 0 to 1"),
        (gptq, {"scales": torch.full((2, N), torch.nan)}, "scales: it holds NaN"),
        (awq, {"version": "gemv_fast"}, "version='gemv_fast' is not read"),
        (lambda: packed(4, None), {"transform_config": {"config_groups": 1}}, "a transform_config is not read"),
        (lambda: packed(4, None), {"format": "marlin-24"}, "format='marlin-24' is not read"),
        (lambda: quip_for_all(2), {"codebook": "D4"}, "codebook='D4' is not read"),
        (lambda: quip_sharp(2), {"lora_rank": 8}, "lora_rank=8 is not read"),
        (llm_int8, {"weight_format": torch.tensor(2).byte()}, "weight_format: the tilings of old GPUs"),
        (sparse, {"quantized_mask": torch.ones(2, N).int()}, "16 of each 32"),
        (lambda: mlnet(8), {"scale": torch.zeros(N)}, "come out infinite"),
        (awq, {"g_idx": GROUP}, "g_idx: awq has no such tensor"),
    ],
)
def test_what_is_not_read_is_refused_by_name(case, changes, message):
    tensors, stated, expected = case()
    is_tensor = torch.is_tensor(next(iter(changes.values())))
    with pytest.raises(ValueError, match=message):
        qcompile.weight_from_tensors(
            tensors | changes if is_tensor else tensors, expected.shape, stated if is_tensor else stated | changes
        )


DAMAGE = [
    lambda x: x.flatten()[1:],
    lambda x: x.flatten(),
    lambda x: x.new_zeros(0),
    lambda x: x.new_zeros(()),
    lambda x: x[None],
    lambda x: x.double(),
    lambda x: torch.randint(256, (x.nbytes,), dtype=torch.uint8).view(x.dtype).view(x.shape),
    torch.zeros_like,
    None,
]
ODD_VALUES = [None, 0, -7, 3, 10**30, 1.5, "x", [], [0, 0], {"x": 1}, True]


def spoiled(stated, pick):
    if not isinstance(stated, dict) or not stated:
        return pick(ODD_VALUES)
    key = pick(sorted(stated))
    return stated | {key: spoiled(stated[key], pick)}


@pytest.mark.filterwarnings("ignore:qcompile")
@every_case
def test_damage_gives_an_error_or_a_whole_weight_and_never_a_half_changed_model(case):
    pick, (tensors, stated, expected) = random.Random(0).choice, case[0](*case[1:])
    for turn in range(40):
        name, damage = pick(sorted(tensors)), pick(DAMAGE)
        state = {key: each for key, each in tensors.items() if key != name} | (
            {name: damage(tensors[name])} if damage else {}
        )
        state, format = (state, stated) if turn % 3 else (tensors, spoiled(stated, pick) or "gptq")
        layer = nn.Linear(K, len(expected), bias=False, device="meta")
        try:
            qcompile.load(state, model=layer, format=format)
        except ValueError:
            assert layer.weight.is_meta
        else:
            assert layer(torch.ones(1, K)).shape == (1, len(expected))
