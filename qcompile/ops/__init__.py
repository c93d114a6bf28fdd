"""The `torch.ops.qcompile` operators. They are opaque to Inductor, and pick their kernel when they run.

An op takes a weight as `parts`, its tensors in the format's order, and `format`, that format as text.
"""

from qcompile.ops.dequantize import dequantize
from qcompile.ops.embedding import embedding
from qcompile.ops.gradient import borrow_gradient
from qcompile.ops.linear import linear

__all__ = ["borrow_gradient", "dequantize", "embedding", "linear"]
