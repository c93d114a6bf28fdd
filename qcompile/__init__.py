"""qcompile: `torch.compile(model, backend="qcompile")` runs an unmodified model on fused quantized kernels."""

from qcompile.api import capture, dequantize, explain, generate, quantize, rewrite
from qcompile.checkpoints import hook
from qcompile.checkpoints.files import CheckpointError
from qcompile.checkpoints.loading import load
from qcompile.checkpoints.readers import weight_from_tensors
from qcompile.checkpoints.saving import save
from qcompile.comparison import Comparison, compare
from qcompile.formats.families.lattice import e8p_codebook
from qcompile.onnx.exporting import export_onnx
from qcompile.ops.hadamard import hadamard_transform
from qcompile.parallel import shard
from qcompile.plan import InvalidExecutionPlan
from qcompile.plan.report import Report
from qcompile.quantizers.absmax import quantize_global, quantize_global_transpose
from qcompile.weight import QuantizedWeight

__all__ = [
    "CheckpointError",
    "Comparison",
    "InvalidExecutionPlan",
    "QuantizedWeight",
    "Report",
    "capture",
    "compare",
    "dequantize",
    "e8p_codebook",
    "explain",
    "export_onnx",
    "generate",
    "hadamard_transform",
    "load",
    "quantize",
    "quantize_global",
    "quantize_global_transpose",
    "rewrite",
    "save",
    "shard",
    "weight_from_tensors",
]

hook.install()
