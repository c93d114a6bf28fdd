"""Defines ops through `torch.library.Library`, whose calls cost a quarter of `custom_op`'s."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

LIBRARY = torch.library.Library("qcompile", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> OpOverload:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qcompile::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.qcompile, name).default
