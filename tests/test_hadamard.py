"""The public Walsh-Hadamard transform, and its kernel."""

import pytest
import torch

import qcompile
from qcompile.kernels import gpu
from qcompile.testing import tolerance
from support import DEVICE, KERNEL_DTYPES, randn, relative_error


def exact(x, factor, transpose=False):
    """By butterflies, in float64."""
    factor = x.new_ones(1, 1) if factor is None else factor.T if transpose else factor
    y, order = x.double(), x.shape[-1] // len(factor)
    for level in range(order.bit_length() - 1):
        first, second = y.unflatten(-1, (-1, 2, 2**level)).unbind(-2)
        y = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return (factor.T.double() @ y.unflatten(-1, (len(factor), order))).flatten(-2) / order**0.5


@pytest.mark.parametrize(
    ("order", "width", "rows"),
    [
        *[(None, 1, 3), (None, 8, 67), (3, 12, 2), (9, 576, 5), (None, 2**15, 1), (7, 14336, 2), (37, 37 * 64, 1)],
        *(pytest.param(*each, marks=pytest.mark.gpu) for each in [(None, 2**20, 2), (7, 28672, 300), (172, 11008, 67)]),
    ],
)
def test_the_kernel_and_the_function_match_the_definition(order, width, rows):
    factor = order and torch.linalg.qr(randn(order, order)).Q.contiguous()
    for dtype, transpose in zip(KERNEL_DTYPES, [True, False, False], strict=False):
        x = randn(rows, width, dtype=dtype)
        public = qcompile.hadamard_transform(x.T.contiguous().T[None], factor, scale=0.5, transpose=transpose)[0]
        for y in (gpu.rotate(x, factor, 0.5, transpose), public):
            assert y.dtype == dtype
            assert relative_error(y, exact(x, factor, transpose) / 2) < tolerance(dtype, "cuda")


@pytest.mark.parametrize("transpose", [False, True])
def test_gradients_reach_the_input_and_the_factor_under_a_compiler_too(transpose):
    given, weights = (randn(2, 5, 48).requires_grad_(), randn(3, 3).requires_grad_()), randn(2, 5, 48)
    expected = torch.autograd.grad((3 * exact(*given, transpose) * weights).sum(), given)
    for call in (
        qcompile.hadamard_transform,
        torch.compile(qcompile.hadamard_transform, backend="aot_eager", fullgraph=True),
    ):
        found = torch.autograd.grad((call(*given, scale=3, transpose=transpose) * weights).sum(), given)
        assert all(relative_error(*pair) < 1e-5 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("x", "factor", "message"),
    [
        (torch.ones(12), None, "a power of two times 1"),
        (torch.ones(10), torch.eye(3), "a power of two times 3"),
        (torch.ones(2, 0), None, "got 0"),
        (torch.ones(1).expand(2**21), None, "at most 1,048,576"),
        (torch.ones(8), torch.ones(2, 4), "square factor"),
        (torch.ones(8).long(), None, "found int64"),
    ],
)
def test_bad_arguments_are_named(x, factor, message):
    with pytest.raises(ValueError, match=message):
        qcompile.hadamard_transform(x, factor)


def test_no_rows_give_an_empty_result():
    assert qcompile.hadamard_transform(torch.ones(0, 8, device=DEVICE)).shape == (0, 8)
