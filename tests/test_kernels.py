"""Every kernel against the dequantized reference: on the CPU, and on the GPU or else in the interpreter."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile import ops
from qcompile.formats.format import Format
from qcompile.formats.inputs import rounded
from qcompile.formats.packed import PackedWeight
from qcompile.kernels import gpu
from qcompile.quantizers.rounding import round_to_nearest
from qcompile.testing import tolerance
from support import DEVICE, KERNEL_DTYPES, random_weight, relative_error, scheme_format

CPU = torch.device("cpu")
PLACES = {"tiled": DEVICE, "cpu": CPU, "canonical": CPU}


def allowed(dtype, layout):
    return tolerance(dtype, "cpu" if layout == "cpu" else "cuda")


def check_linear(fmt, x, with_bias=True, layers=1):
    weight = random_weight(fmt, x.device)
    bias = torch.randn(fmt.N, device=x.device).to(x.dtype) if with_bias else None
    y = ops.linear(x, weight.tensors, fmt.text, bias)
    exact = x.double() @ weight.dequantize().double().T + (bias.double() if with_bias else 0)
    assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, x.dtype, True)
    assert relative_error(y, exact) < allowed(x.dtype, fmt.layout) * layers
    assert torch.equal(y, ops.linear(x, weight.tensors, fmt.text, bias))


@pytest.mark.parametrize("layout", PLACES)
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@settings(max_examples=12)
@given(data=st.data())
def test_linear_matches_the_reference_at_awkward_sizes(layout, bits, data):
    fmt = Format(
        bits,
        N=data.draw(st.integers(9, 150)),
        K=data.draw(st.integers(1, 700)),
        group_size=data.draw(st.sampled_from([32, 64, 96, 128, 256, -1])),
        layout=layout,
        scale_dtype=data.draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])),
        zero_dtype=data.draw(st.sampled_from([torch.uint8, torch.float32])),
    )
    rows = data.draw(st.sampled_from([1, 2, 3, 7, 8, 13, 17, 70, 300]))
    x = torch.randn(rows, fmt.K, device=PLACES[layout]).to(data.draw(st.sampled_from(KERNEL_DTYPES)))
    check_linear(fmt, x, data.draw(st.booleans()))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 3, 8, 11, 33, 129, 600])
@pytest.mark.parametrize(
    ("bits", "N", "K", "group_size", "dtype"),
    [
        (4, 4096, 4096, 128, torch.bfloat16),
        (4, 1000, 14336, 128, torch.float16),
        (4, 17001, 1000, 32, torch.bfloat16),
        (4, 48, 70001, -1, torch.float32),
        (8, 520, 5120, 64, torch.bfloat16),
        (3, 4100, 4096, 128, torch.bfloat16),
        (2, 1000, 3000, 32, torch.float16),
    ],
)
def test_linear_matches_the_reference_at_real_sizes(rows, bits, N, K, group_size, dtype):
    check_linear(Format(bits, N, K, group_size, "tiled"), torch.randn(rows, K, device=DEVICE).to(dtype))


def test_the_tolerance_catches_two_swapped_nibbles():
    weight = random_weight(Format(4, 64, 4096, 128), CPU)
    codes = weight.parts["codes"].clone()
    codes[:, 0] = codes[:, 0] << 4 | codes[:, 0] >> 4
    swapped = PackedWeight(weight.format, weight.parts | {"codes": codes})
    x = torch.randn(8, 4096)
    assert relative_error(x @ swapped.dequantize().T, x @ weight.dequantize().T) > 2 * allowed(torch.bfloat16, "tiled")


@pytest.mark.parametrize("layout", PLACES)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0, :256],
        lambda x: x[:2, :3, 33:289],
        lambda x: x[:, 0, :2].T[:, :256],
        lambda x: x[0, :1, 1:257].expand(5, 256),
        lambda x: x[0, :1, 1:257],
    ],
    ids=["vector", "slice", "transposed", "expanded", "misaligned"],
)
def test_linear_takes_any_rank_and_stride(layout, view):
    check_linear(Format(4, 40, 256, 128, layout), view(torch.randn(256, 3, 320, device=PLACES[layout]).half()))


@pytest.mark.parametrize("layout", PLACES)
def test_no_rows_give_an_empty_result(layout):
    weight = random_weight(Format(4, 40, 64, 32, layout), PLACES[layout])
    x = torch.empty(2, 0, 64, device=weight.device, dtype=torch.float16)
    y = ops.linear(x, weight.tensors, weight.format.text, None)
    assert (y.shape, y.dtype) == ((2, 0, 40), torch.float16)
    assert ops.embedding(x[..., 0].long(), weight.tensors, weight.format.text, x.dtype).shape == (2, 0, 64)


@pytest.mark.parametrize("layout", ["tiled", "cpu"])
@pytest.mark.parametrize("rows", [1, 20, 300])
def test_partial_sums_may_pass_the_float16_limit_and_zero_rows_give_zeros(layout, rows):
    floats = torch.zeros(16, 4096, device=PLACES[layout])
    floats[0, :2048], floats[0, 2048:] = 0.5, -0.5
    weight = round_to_nearest(floats, Format(4, 16, 4096, 128, layout))
    y = ops.linear(floats.new_full((rows, 4096), 100).half(), weight.tensors, weight.format.text, None)
    # The CPU's kernel rounds each group's offset to bfloat16; the terms' sizes add up to 204,800.
    assert y.abs().max() < (204_800 * 2**-9 if layout == "cpu" else 1)
    assert not y[:, 1:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-15, 1e13])
def test_bfloat16_inputs_keep_their_precision_far_from_one(size):
    check_linear(Format(4, 64, 512, 128, "tiled"), (torch.randn(1, 512, device=DEVICE) * size).bfloat16(), False)


@pytest.mark.parametrize("layout", PLACES)
@pytest.mark.parametrize(
    "transform",
    [
        {"permuted": True},
        {"column_scaled": True},
        {"permuted": True, "column_scaled": True, "input_rotation": 3, "row_scaled": True},
        {"input_rotation": 3, "output_rotation": 5, "row_scaled": True},
    ],
)
def test_transforms_are_honoured_by_every_op(layout, transform):
    fmt = Format(4, 80, 96, 32, layout, **transform)
    check_linear(fmt, torch.randn(3, 96, device=PLACES[layout]))
    weight = random_weight(fmt, PLACES[layout])
    torch.testing.assert_close(ops.dequantize(weight.tensors, fmt.text, torch.float32), weight.dequantize())
    if not fmt.output_rotation:
        index = torch.tensor([79, 0, 3], device=weight.device)
        rows = ops.embedding(index, weight.tensors, fmt.text, torch.float32)
        torch.testing.assert_close(rows, weight.dequantize()[index])


@pytest.mark.parametrize("layout", PLACES)
@pytest.mark.parametrize(("bits", "K", "group_size"), [(4, 301, 32), (8, 576, 64), (8, 40, -1)])
@pytest.mark.parametrize("scale", [1.0, 1.5, "tensor"])
def test_embedding_is_exact(layout, bits, K, group_size, scale):
    weight = random_weight(Format(bits, 131, K, group_size, layout), PLACES[layout])
    index = torch.randint(131, (9, 6), device=weight.device, dtype=torch.int32 if bits == 4 else torch.int64).T[::2]
    factor = torch.tensor(2.5, device=weight.device) if scale == "tensor" else scale
    extra = (1.0, factor) if scale == "tensor" else (scale,)
    rows = ops.embedding(index, weight.tensors, weight.format.text, torch.float16, *extra)
    assert torch.equal(rows, weight.dequantize(torch.float16)[index] * factor)


@pytest.mark.parametrize("index", [-1, 20, 2**40])
def test_an_index_out_of_range_fails_as_in_torch_on_the_cpu(index):
    weight = random_weight(Format(8, 20, 64, 32, "cpu"), CPU)  # rows 20 to 63 exist, as padding
    with pytest.raises(IndexError, match="index out of range in self"):
        ops.embedding(torch.tensor([0, index]), weight.tensors, weight.format.text, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("index", [-1, 20])
def test_an_index_out_of_range_fails_as_in_torch_on_the_gpu(index):
    program = (
        "import torch, qcompile; ids = torch.tensor([0]).cuda();"
        "table = qcompile.quantize(torch.nn.Embedding(20, 256).cuda(), ids);"
        f"print(table(ids + {index}).sum().item())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr


@pytest.mark.parametrize("rows", [1, 3, 8, 21, 130])
@pytest.mark.parametrize(
    ("scheme", "N", "K", "group_size"),
    [
        ("int4", 37, 333, 32),
        ("int8", 70, 1112, 128),
        ("int3", 37, 1112, 64),
        ("w4a8", 37, 1100, 64),
        ("fp8", 37, 333, -1),
    ],
)
def test_kernels_stay_inside_guard_bands(rows, scheme, N, K, group_size, monkeypatch):
    """A read past a float buffer would meet NaN, and a write past any buffer would change its band."""
    buffers = []

    def banded(tensor):
        band = torch.full((4096,), 255, dtype=torch.uint8, device=DEVICE)
        buffers.append(torch.cat([band, tensor.flatten().view(torch.uint8), band]))
        return buffers[-1][4096:-4096].view(tensor.dtype).view(tensor.shape)

    weight = random_weight(scheme_format(scheme, N, K, group_size))
    x, bias = (torch.randn(shape, device=DEVICE).half() for shape in [(rows, K), (N,)])
    exact = rounded(x.float(), weight.format.input_dtype) @ weight.dequantize().T + bias
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *given, **named: banded(empty(*given, **named)))
    y = gpu.linear(banded(x), weight.format, list(map(banded, weight.tensors)), banded(bias))
    assert relative_error(y, exact) < allowed(torch.bfloat16 if scheme == "fp8" else x.dtype, "tiled")
    assert len(buffers) > len(weight.tensors) + 2
    assert all((buffer[:4096] == 255).all() and (buffer[-4096:] == 255).all() for buffer in buffers)


@pytest.mark.gpu
def test_an_output_of_more_than_2_to_the_31_elements_is_right_to_the_end():
    weight = random_weight(Format(4, 65536, 128, 128, "tiled"))
    x = torch.randn(32769, 128, device=DEVICE).half()
    y = ops.linear(x, weight.tensors, weight.format.text, None)
    assert relative_error(y[-2:], x[-2:].float() @ weight.dequantize().T) < allowed(x.dtype, "tiled")


@pytest.mark.gpu
def test_work_is_ordered_on_a_side_stream_and_replays_in_a_cuda_graph():
    weight = random_weight(Format(4, 512, 512, 128, "tiled"))
    x, slow = torch.zeros(1, 512, device=DEVICE).half(), torch.randn(8192, 8192, device=DEVICE)
    dense = weight.dequantize()

    def twice():
        first = ops.linear(x, weight.tensors, weight.format.text, None)
        return ops.linear(first, weight.tensors, weight.format.text, None)

    twice()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.copy_((slow @ slow)[:1, :512] / 90)
        y = twice()
    torch.cuda.synchronize()
    assert relative_error(y, x.float() @ dense.T @ dense.T) < 2e-3
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = twice()
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert relative_error(y, x.float() @ dense.T @ dense.T) < 2e-3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_weight_on_the_second_gpu_runs_there():
    check_linear(Format(4, 64, 256, 128, "tiled"), torch.randn(1, 256, device="cuda:1").half())
    assert torch.cuda.current_device() == 0
