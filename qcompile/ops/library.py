"""Defines ops through `torch.library.Library`, whose calls cost a quarter of `custom_op`'s."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

LIBRARY = torch.library.Library("qcompile", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> OpOverload:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qcompile::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.qcompile, name).default


def define_composite(schema: str, run: Callable[..., Any]) -> OpOverload:
    """An op that passes see whole, and that dissolves into whatever `run` calls when it is compiled."""
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.qcompile, name).default


def is_plain_inference(device: torch.device, *arguments: object) -> bool:
    """Whether a call needs neither gradients nor autocast, which fused kernels do not have."""
    tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return not needs_gradient and not torch.is_autocast_enabled(device.type)


def _keys(*names: str) -> Any:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets)


_PLAIN = (Tensor, torch.nn.Parameter)
# Those that do nothing to a call of ours with no gradient and no autocast.
_IDLE_KEYS = _keys("BackendSelect", "ADInplaceOrView", "CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA")


def is_unobserved(tensor: Tensor) -> bool:
    """Whether the dispatcher would hand it straight to a kernel, past no compiler, profiler, mode or transform."""
    if torch.compiler.is_compiling() or torch.autograd._profiler_enabled() or type(tensor) not in _PLAIN:
        return False
    keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set() | _IDLE_KEYS
    needs_gradient = (tensor.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0
    return keys == _IDLE_KEYS and not needs_gradient and not torch._C._is_any_autocast_enabled()
