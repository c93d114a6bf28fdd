"""One differential test for every product kernel: each scheme, at seeded row counts, shapes, dtypes and epilogues."""

import random
from dataclasses import replace

import pytest
import torch

from qcompile.formats.format import Format
from qcompile.kernels import gpu, gpu_rotation, reference
from qcompile.kernels.fusion import Norm
from qcompile.kernels.launch import Card, card_of
from support import DEVICE, KERNEL_DTYPES, check_fused, randn, scheme_format

SCHEMES = ["int4", "int8", "int3", "int2", "w8a8", "fp8", "w4a8", "nf4", "e2m1", "sparse4", "e8p", "e8p3", "e8p4"]


def check_drawn(scheme, rows, seed, widths, depths):
    pick = random.Random(f"{scheme} {rows} {seed}").choice
    K, N, group_size = pick(depths), pick(widths), pick([32, 64, 96, 128, 128, 256, -1])
    group_size = 16 if scheme == "e2m1" else group_size
    dtype = pick([each for each in KERNEL_DTYPES if each.itemsize == 2] * 2 + [torch.float32])
    outputs, epilogue = pick(
        [
            ([N], {}),
            ([N], {"activation": "gelu", "adds": True}),
            ([N, 33, 272], {}),
            ([N, N], {"activation": "silu", "gate": pick([0, 1])}),
            ([N // 16 * 32], {"activation": "silu", "gate": 0, "adds": True}),
        ]
    )
    formats = [scheme_format(scheme, width, K, group_size) for width in outputs]
    if scheme.startswith(("int", "nf4", "sparse")) and pick([True, False, False]):
        tables = {"scale_dtype": pick([torch.float16, torch.float32]), "zero_dtype": pick([torch.uint8, torch.float16])}
        formats = [replace(fmt, **tables) for fmt in formats]
    norm = pick([None, Norm("rms", 1e-5, randn(K, dtype=dtype))])
    if pick([True, False]):
        formats = [replace(fmt, column_scaled=True, mixed=scheme == "w8a8" and K % 16 == 0) for fmt in formats]
    x = randn(rows, K, dtype=dtype) / K**0.5
    check_fused(x, formats, pick([True, False]), norm, **epilogue, repeats=20 if x.is_cuda else 0)


@pytest.mark.parametrize("rows", [2, 19])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_matches_the_reference(scheme, rows):
    check_drawn(scheme, rows, 0, [47, 64], [100, 264])


@pytest.mark.parametrize("rows", [1, 4, 19])
@pytest.mark.parametrize("kind", [None, "rms", "layer"])
@pytest.mark.parametrize("scheme", ["int4", "w8a8"])
def test_column_scales_are_applied_with_any_norm(scheme, kind, rows):
    fmt = replace(scheme_format(scheme, 48, 208), column_scaled=True, mixed=scheme == "w8a8")
    for dtype in KERNEL_DTYPES:
        check_fused(randn(rows, 208, dtype=dtype), [fmt] * 2, norm=kind and Norm(kind, 1e-5, randn(208, dtype=dtype)))


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize(
    "fmt",
    [Format(4, 48, 592, 32, "tiled", permuted=True), Format(8, 48, 208, 128, "tiled", torch.float32, grid="float8")],
    ids=["act-order", "block fp8"],
)
def test_formats_from_checkpoints_are_fused_too(fmt, rows):
    for dtype in KERNEL_DTYPES:
        norm = Norm("layer", 1e-5, randn(fmt.K, dtype=dtype), randn(fmt.K, dtype=dtype))
        check_fused(randn(rows, fmt.K, dtype=dtype), [fmt] * 2, True, norm, "silu", 0)


@pytest.mark.parametrize(("widths", "gate"), [([14336] * 2, 0), ([28672], None)])
def test_wide_rotations_match_the_reference_in_the_tiles_of_many_rows(widths, gate, monkeypatch):
    sizes_for, hopper = gpu_rotation.sizes_for, Card(90, 1, 0)
    if DEVICE.type == "cpu":  # The interpreter would take minutes over many rows, or over the product.
        monkeypatch.setattr(gpu_rotation, "sizes_for", lambda card, few, *rest: sizes_for(hopper, False, *rest))
        monkeypatch.setattr(gpu, "_unfused", lambda x, layer, way: reference.linear(x, *layer))
    x, formats = randn(3 if DEVICE.type == "cpu" else 700, 64).half() / 8, [scheme_format("e8p", N, 64) for N in widths]
    check_fused(x, formats, activation="silu", gate=gate)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("rows", [1, 3, 9, 17, 33, 64, 129, 700, 2200])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_regime_matches_the_reference_again_and_again(scheme, rows, seed):
    check_drawn(scheme, rows, seed, [47, 520, 1024, 4100], [40, 1000, 2048, 3080, 4096, 4097])


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [80, 89])
@pytest.mark.parametrize("rows", [12, 33, 300])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_kernels_of_older_cards_match_the_reference(scheme, rows, capability, monkeypatch):
    if card_of(DEVICE).capability <= capability:
        pytest.skip("this card is no newer")
    older = card_of(DEVICE)._replace(capability=capability, shared_bytes=99 * 1024)
    monkeypatch.setattr(gpu, "card_of", lambda device: older)
    check_drawn(scheme, rows, capability, [47, 1024, 4100], [1000, 2048, 3080])
