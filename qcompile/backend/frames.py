"""What Dynamo is compiling: the model behind a graph, whether it can be captured whole, and how often."""

import contextlib
import gc
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo import config, convert_frame, eval_frame
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, Unsupported, UserError
from torch._dynamo.source import AttrSource, SubclassAttrListSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_metrics_context
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from qcompile.weight import QuantizedWeight

RECOMPILE_HEADROOM = 8
CAPTURE_FAILURES = (Unsupported, UserError, FailOnRecompileLimitHit)  # why a call that must be one graph is not


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing makes millions of objects that live to its end. Searching them for garbage is a tenth of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def leaving_no_weak_references() -> Any:
    """Dynamo clears them only for a backend with a name. One that stays would make `model.to()` fail."""
    return config.patch(invalidate_compile_context_weakrefs=True)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside what `torch.compile` returned."""
    return unwrap(model._orig_mod) if isinstance(model, eval_frame.OptimizedModule) else model


def cause(error: Exception) -> Exception:
    """What a backend raised, out of Dynamo's wrapping."""
    return error.inner_exception if isinstance(error, BackendCompilerFailed) else error


def compile_options(model: nn.Module) -> dict[str, Any]:
    """The options with which a model was given to this backend, in whichever spelling."""
    inner = unwrap(model)
    for call in (vars(model).get("forward"), inner._compiled_call_impl, vars(inner).get("forward")):
        if inspect.isfunction(call) and hasattr(call, "_torchdynamo_orig_callable"):
            context = inspect.getclosurevars(call).nonlocals.get("self")
            wrapper = eval_frame.innermost_backend(context.callback) if context and context.callback else None
            if getattr(wrapper, "compiler_name", None) == "qcompile":
                return dict(wrapper.kwargs.get("options", {}))  # type: ignore[union-attr]
    return {}


def called_model() -> nn.Module | None:
    """The module whose compiled call is running, also when a graph break has left only a part of it in the frame."""
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))):
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame):
            called = inspect.unwrap(
                frame.f_locals["fn"], stop=lambda f: isinstance(f, nn.Module) or inspect.ismethod(f)
            )
            owner = getattr(called, "__self__", called)
            return owner if isinstance(owner, nn.Module) else None
    return None


def roots(parameters: Iterable[Node]) -> dict[str, nn.Module]:
    """The modules that names count from: the called model, or else the outermost modules that hold these inputs."""
    model = called_model()
    inside = {id(module) for module in model.modules()} if model is not None else set()
    found: dict[str, nn.Module] = {} if model is None else {"": model}
    output = InstructionTranslator.current_tx().output
    scope = {"L": output.local_scope, "G": output.global_scope}
    for node in parameters:
        chain = [node._dynamo_source]  # type: ignore[attr-defined]
        while hasattr(chain[-1], "base"):
            chain.append(chain[-1].base)
        for source in reversed(chain[1:]):
            owner = source.get_value(scope, {}, {})
            if isinstance(owner, nn.Module):
                if id(owner) not in inside:
                    inside |= {id(module) for module in owner.modules()}
                    found[f"{type(owner).__name__}{len(found)}" if found else ""] = owner
                break
    return found


def drop_guards_on_parts(captured: GraphModule, inputs: Sequence[Any]) -> None:
    """A quantized weight's format, which stays guarded, fixes its parts. Checking them too is most of a call's cost."""
    sources = [node._dynamo_source for node in captured.graph.find_nodes(op="placeholder")]
    implied: set[Any] = set()
    for source, given in zip(sources, inputs, strict=True):
        if isinstance(given, QuantizedWeight):
            implied |= {SubclassAttrListSource(source), *(AttrSource(source, name) for name in given.packed.parts)}
    guards = TracingContext.get().guards_context.dynamo_guards
    implied -= set(sources)
    for guard in [guard for guard in guards if guard.originating_source in implied]:
        guards.inner.discard(guard)


def first_graph_break(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why Dynamo cannot capture a call whole. Runs nothing, and leaves no entry in Dynamo's caches."""

    def whole() -> Any:
        return call(*args, **kwargs)

    try:
        with get_metrics_context(), torch.no_grad(), config.patch(capture_scalar_outputs=False):
            convert_frame.fullgraph_capture(whole, ())
    except CAPTURE_FAILURES as error:
        return str(error).partition("\n")[0]
    return None


def _set_for_every_thread(name: str, value: object) -> None:
    """In later versions of torch, a setting holds only in the thread that made it."""
    config._config[name].default = value  # type: ignore[attr-defined]
    setattr(config, name, value)


def keep_below_recompile_limit(captured: GraphModule) -> None:
    """Past its limit Dynamo runs a frame eagerly, hence in float. So the limit moves up, loudly, while it can."""
    count = captured.meta["dynamo_compile_id"].frame_compile_id + 1
    advice = "Vary shapes and options less, or call qcompile.quantize first: such a model is quantized even when eager."
    if count >= config.accumulated_recompile_limit:
        _set_for_every_thread("fail_on_recompile_limit_hit", True)  # or the next try would succeed, with no backend
        raise RuntimeError(f"qcompile: after {count} compilations Dynamo would run this code in float. {advice}")
    if count >= config.recompile_limit:
        _set_for_every_thread("recompile_limit", count + RECOMPILE_HEADROOM)
        warnings.warn(
            f"qcompile: this code has been compiled {count} times. So that it does not fall back to the float weights, "
            f"torch._dynamo.config.recompile_limit is now {config.recompile_limit}. {advice}",
            stacklevel=1,
        )
