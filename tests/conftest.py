import gc
import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from packaging.version import Version

pytest.register_assert_rewrite("support")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each process tries out the compiler first
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:  # httpcore2 2.19 overflows on a timeout of over 24 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

    import triton
    import triton.runtime.interpreter as interpreter

    _patch = interpreter._patch_lang_tensor

    def _patch_index_too(tensor, scope):
        """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 refuses."""
        _patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_index_too

    def _fma(_, x, y, z):
        """Before 3.9, Triton rounds the product too, which a GPU does not."""
        return interpreter.TensorHandle((x.data.astype(float) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    if Version(triton.__version__) < Version("3.9"):
        interpreter.InterpreterBuilder.create_fma = _fma

    _patch_lang, _launch, _patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def _patch_once(function):
        """Triton patches its language again for every call of a device function, which is most of its time."""
        if function.__module__ not in _patched:
            _patched.add(function.__module__)
            return _patch_lang(function)

    interpreter._patch_lang = _patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: _patched.clear() or _launch(*args, **kwargs)

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Each `quantize` collects garbage, which would otherwise search all that the libraries hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    importlib.import_module("qcompile.kernels.routines").forget()  # late, since that imports Triton
