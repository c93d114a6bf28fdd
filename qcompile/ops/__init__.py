"""The `torch.ops.qcompile` operators. They are opaque to Inductor, and pick their kernel when they run.

An op takes a weight as `parts`, its tensors in the format's order, and `format`, that format as text.
A fused op is its kernel where there is one that applies, and elsewhere the separate ops that it stands for.
"""

from qcompile.ops.add_norm import add_norm
from qcompile.ops.attention import attention
from qcompile.ops.dequantize import dequantize
from qcompile.ops.embedding import embedding
from qcompile.ops.fused_linear import fused_linear
from qcompile.ops.gradient import borrow_gradient
from qcompile.ops.hadamard import hadamard
from qcompile.ops.linear import linear
from qcompile.ops.stacked_linear import stacked_linear

__all__ = [
    "add_norm",
    "attention",
    "borrow_gradient",
    "dequantize",
    "embedding",
    "fused_linear",
    "hadamard",
    "linear",
    "stacked_linear",
]
