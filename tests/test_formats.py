import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qcompile.formats import packed, transforms
from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight, packed_bytes
from qcompile.quantizers.rounding import round_to_nearest
from support import random_weight

CPU = torch.device("cpu")
any_format = st.builds(
    Format,
    bits=st.sampled_from([2, 3, 4, 8]),
    N=st.integers(1, 150),
    K=st.integers(1, 600),
    group_size=st.sampled_from([32, 64, 96, 128, 512, -1]),
    scale_dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    zero_dtype=st.sampled_from([torch.uint8, torch.uint8, torch.float16]),
)


def from_codes(fmt, codes):
    scale, zero_point = torch.full((fmt.N, 1), 0.5, dtype=torch.bfloat16), torch.full((fmt.N, 1), 2, dtype=torch.uint8)
    return PackedWeight.build(fmt, CPU, lambda rows: (codes.to(torch.uint8)[rows], scale[rows], zero_point[rows]))


def test_canonical_bytes_are_those_worked_out_by_hand():
    weight = from_codes(Format(4, 1, 3, -1), torch.tensor([[1, 2, 15]]))
    assert weight.parts["codes"].tolist() == [[0x21, 0x0F]]
    assert weight.dequantize().tolist() == [[-0.5, 0.0, 6.5]]


def test_narrow_codes_are_one_stream_of_bits():
    assert from_codes(Format(2, 1, 5, -1), torch.tensor([[1, 2, 3, 0, 3]])).parts["codes"].tolist() == [[0x39, 0x03]]
    assert from_codes(Format(3, 1, 4, -1), torch.tensor([[1, 2, 7, 5]])).parts["codes"].tolist() == [[0xD1, 0x0B]]


@pytest.mark.parametrize("layout", ["canonical", "tiled", "cpu"])
@pytest.mark.parametrize("bits", [2, 3])
def test_narrow_codes_are_dense_in_every_layout(bits, layout):
    assert random_weight(Format(bits, 64, 256, 128, layout), CPU).parts["codes"].nbytes == 64 * 256 * bits // 8


def test_tiled_words_are_those_in_the_drawing():
    rows = torch.stack([torch.arange(16), 15 - torch.arange(16)])
    words = from_codes(Format(4, 2, 16, -1, "tiled"), rows).parts["codes"][0, 0, 0].tolist()
    assert [word & 0xFFFFFFFF for word in words[:2]] == [0x69E178F0, 0x4BC35AD2]
    assert from_codes(Format(8, 2, 16, -1, "tiled"), rows).parts["codes"][0, 0, 0, 1] == 0x0C030D02


@given(any_format)
def test_every_layout_holds_the_same_weight_without_loss(fmt):
    weight = random_weight(fmt, CPU)
    for layout in ("tiled", "cpu"):
        moved = weight.to(CPU, layout)
        assert torch.equal(moved.dequantize(), weight.dequantize())
        assert all(map(torch.equal, moved.to(CPU, "canonical").tensors, weight.tensors))
        assert sum(part.nbytes for part in moved.tensors) == packed_bytes(moved.format)


@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_cpu_layout_is_read_back_on_other_processors(capability):
    test = f"{__file__}::test_every_layout_holds_the_same_weight_without_loss"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment).returncode == 0


@pytest.mark.parametrize("layout", ["canonical", "tiled", "cpu"])
def test_runs_of_rows_join_up(layout, monkeypatch):
    floats, fmt = torch.randn(200, 96), Format(8, 200, 96, 32, layout)
    whole = round_to_nearest(floats, fmt)
    monkeypatch.setattr(packed, "row_runs", lambda fmt: (slice(at, min(at + 64, 200)) for at in range(0, 200, 64)))
    assert all(map(torch.equal, round_to_nearest(floats, fmt).tensors, whole.tensors))


@given(any_format, st.sampled_from([1e-30, 1e-3, 1.0, 1e30]), st.sampled_from([0.0, 5.0]))
def test_rounding_is_within_half_a_step_and_keeps_zeros(fmt, size, offset):
    fmt = replace(fmt, scale_dtype=torch.bfloat16)
    floats = (torch.randn(fmt.N, fmt.K) + offset) * size * (torch.rand(fmt.N, fmt.K) > 0.2)
    floats[0] = 0
    weight = round_to_nearest(floats, fmt)
    step = weight.parts["scale"].float().repeat_interleave(fmt.group_width, 1)[:, : fmt.K]
    codes, gap = weight.affine(slice(None))[0], (floats - weight.dequantize()) / step
    beyond = ((codes == 0) & (gap < 0) | (codes == 2**fmt.bits - 1) & (gap > 0)) & (
        fmt.bits < 8
    )  # a searched grid clips
    assert (beyond | (gap.abs() <= 0.5001)).all()
    assert (step[1:] <= 2.02 * floats.abs().max() / (2**fmt.bits - 1) + 1e-37).all()
    assert not weight.dequantize()[floats == 0].any()


def test_rotation_is_the_kronecker_product_with_a_hadamard_matrix():
    factor, x = torch.linalg.qr(torch.randn(3, 3)).Q.contiguous(), torch.randn(5, 24)
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(8)] for i in range(8)]) / 8**0.5
    torch.testing.assert_close(transforms.rotate(x, factor), x @ torch.kron(factor, hadamard))


@given(any_format)
def test_a_format_survives_its_text(fmt):
    assert Format.parse(fmt.text) == fmt


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: part[:-1], r"scale: expected shape \[4, 2\], found \[3, 2\]"),
        (lambda part: part.float(), "scale: expected bfloat16, found float32"),
        (lambda part: part.to("meta"), "scale: expected on cpu with the codes, found on meta"),
        (lambda part: part.T.contiguous().T, "scale: expected contiguous"),
    ],
)
def test_inconsistent_parts_are_refused(change, message):
    weight = random_weight(Format(4, 4, 64, 32), CPU)
    with pytest.raises(ValueError, match=message):
        PackedWeight(weight.format, weight.parts | {"scale": change(weight.parts["scale"])})
