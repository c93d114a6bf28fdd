"""Random small models, made of what the passes match and of near misses, and their check against the twin.

For a long run: `python tests/random_graphs.py FIRST_SEED COUNT`. One graph in 50 then goes through Inductor too.
"""

import contextlib
import copy
import random
import sys
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

import qcompile
from qcompile.backend import entry
from qcompile.comparison import compare_outputs
from qcompile.kernels import cpu, reference
from qcompile.testing import tolerance
from support import DEVICE, compiled

EXPERTS, HEADS, SLOTS, VOCABULARY = 3, 2, 5, 80


def rms(x, eps=1e-2, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def centered(x):
    return x - x.mean(-1, keepdim=True)


def changed_later(x, g, b):
    x = x.clone()
    y = rms(x) * g
    x.mul_(2)
    return y


NORMS = [
    lambda x, g, b: x,
    lambda x, g, b: g * rms(x),
    lambda x, g, b: (rms(x.float()) * (1 + g.float())).type_as(x),
    lambda x, g, b: g * rms(x.float()).to(x.dtype) + b,
    lambda x, g, b: F.rms_norm(x, x.shape[-1:], g, 0.1),
    lambda x, g, b: F.layer_norm(x, x.shape[-1:], g, b, 0.1),
    lambda x, g, b: F.layer_norm(x, x.shape[-1:], None, b) * g,
    lambda x, g, b: centered(x) / (x.var(-1, unbiased=False, keepdim=True) + 0.1).sqrt() * g + b,
    lambda x, g, b: x * ((x * x).mean(-1, keepdim=True) + 0.1) ** -0.5,
    # Near misses.
    lambda x, g, b: centered(x) / (x.var(-1, keepdim=True) + 0.1).sqrt() * g,
    lambda x, g, b: x / (x.square().mean(-1, keepdim=True).sqrt() + 0.1) * g,
    lambda x, g, b: x / (x.var(-1, unbiased=False, keepdim=True) + 0.1).sqrt(),
    lambda x, g, b: centered(x) * torch.rsqrt((x + 1).square().mean(-1, keepdim=True) + 0.1),
    lambda x, g, b: rms(x, 1.0, 0) * g,
    lambda x, g, b: rms(x) * (2 + g),
    lambda x, g, b: rms(x) * torch.add(g, 1, alpha=2),
    lambda x, g, b: torch.add(rms(x) * g, b, alpha=-1),
    lambda x, g, b: (rms(x) + b) * g,
    lambda x, g, b: F.layer_norm(x, x.shape[-2:]),
    lambda x, g, b: rms(x) * g[:1],
    changed_later,
]


def flat(product):
    return lambda x, w, b: product(x.reshape(-1, x.shape[-1]), w, b).view(*x.shape[:-1], -1)


# Each with whether its weight is `[K, N]`.
PRODUCTS = [
    *[(lambda x, w, b: F.linear(x, w), False), (F.linear, False)] * 3,
    (lambda x, w, b: x @ w.T + b, False),
    (lambda x, w, b: b + x @ w, True),
    (lambda x, w, b: (x @ w).add_(b), True),
    (lambda x, w, b: torch.add(x @ w, b, alpha=0.5), True),
    (lambda x, w, b: torch.einsum("...k,nk->...n", x, w), False),
    (lambda x, w, b: (w @ x.mT).mT, False),
    (lambda x, w, b: F.linear(x.float(), w.float()).to(x.dtype), False),
    (lambda x, w, b: F.linear(x, w.t().contiguous(), b[:1]), True),
    (lambda x, w, b: torch.cat([F.linear(x, w[:16], b[:16]), F.linear(x + 1, w[16:])], -1), False),
    (lambda x, w, b: F.linear(x, w * 0.5), False),
    (lambda x, w, b: F.linear(x, w) + w.sum(1), False),
    (flat(lambda x, w, b: torch.addmm(b, x, w)), True),
    (flat(lambda x, w, b: torch.addmm(b, x, w, beta=0.25, alpha=0.5)), True),
    (flat(lambda x, w, b: torch.addmm(x[:, :1], x, w.T)), False),
]
STACKED = [
    lambda x, w, i: torch.bmm(w[i], x[..., None])[..., 0],
    lambda x, w, i: (x[:, None] @ w.mT[i - EXPERTS]).squeeze(1),
    lambda x, w, i: (x[:, None] @ w.index_select(0, i).mT)[:, 0],
    lambda x, w, i: F.linear(x, w[1]) - x @ w[2].T,
    lambda x, w, i: (x @ w.transpose(1, 2)).mean(0),
    lambda x, w, i: (w[i].flip(1) @ x[..., None])[..., 0],
]
ACTIVATIONS = [
    lambda y: y,
    F.silu,
    F.gelu,
    F.relu,
    torch.sigmoid,
    lambda y: F.gelu(y, approximate="tanh"),
    lambda y: 0.5 * y * (1 + torch.tanh(0.7978845608028654 * (y + 0.044715 * y**3))),
    lambda y: y * torch.sigmoid(1.702 * y),
    lambda y: F.relu(y) ** 2,
    lambda y: F.silu(y.float()).to(y.dtype),
    # Near misses.
    lambda y: y * torch.sigmoid(1.7 * y),
    lambda y: F.leaky_relu(y, 0.1),
    lambda y: F.relu(y).clamp(max=0.5),
    lambda y: F.relu(y - 0.5),
    lambda y: F.relu(y) * y + y,
    lambda y: -F.relu(-y),
]
GATES = [
    lambda y, f: f(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1],
    lambda y, f: y[..., : y.shape[-1] // 2] * f(y[..., y.shape[-1] // 2 :]),
    lambda y, f: (lambda a, b: b * f(a))(*y.split(y.shape[-1] // 2, -1)),
    lambda y, f: f(y[..., ::2]) * y[..., 1::2],
    lambda y, f: f(y[..., : y.shape[-1] // 2]) * y[..., 1 : y.shape[-1] // 2 + 1],
    lambda y, f: f(y.chunk(2, -1)[0]) + y.chunk(2, -1)[1],
]


def added_to_a_changed_copy(x, y):
    x = x.clone()
    return y + x.mul_(0.5)


SUMS = [
    lambda x, y: x + y,
    lambda x, y: y + x,
    lambda x, y: y,
    lambda x, y: y.add_(x),
    lambda x, y: x.clone().add_(y),
    lambda x, y: x + rms(y),
    lambda x, y: x - y,
    lambda x, y: torch.add(y, x, alpha=0.5),
    lambda x, y: torch.add(x, y, alpha=0.5),
    lambda x, y: y + x[:1],
    lambda x, y: (y + x.float()).to(x.dtype),
    lambda x, y: (x + y) * torch.tanh(y),
    added_to_a_changed_copy,
]
ROTARIES = [
    lambda x, c, s: x,
    lambda x, c, s: x * c + torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1) * s,
    lambda x, c, s: x * c + torch.cat([x[..., x.shape[-1] // 2 :], -x[..., : x.shape[-1] // 2]], -1) * s,
    lambda x, c, s: x * s + torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1) * c,
    lambda x, c, s: x * c + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * s,
]
REPEATS = [
    lambda cache: cache.repeat_interleave(2, 1),
    lambda cache: cache[:, :, None].expand(-1, -1, 2, -1, -1).reshape(cache.shape[0], -1, *cache.shape[2:]),
    lambda cache: cache.repeat(1, 2, 1, 1),
]
LOOKUPS = [
    lambda table, ids: table(ids),
    lambda table, ids: table(ids) * 1.5,
    lambda table, ids: table.weight[ids - VOCABULARY],
    lambda table, ids: table(ids) * (ids[..., None] % 2),
    lambda table, ids: (lambda rows: rows * 2 + rows)(table(ids)),
]
LAYOUTS = [
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    lambda x: F.pad(x, (3, 8))[..., 3:-8],
    lambda x: x[:1].expand(x.shape),
]


class RandomModel(nn.Module):
    """Every choice is made here. A step is a function of the model, so that a copy runs on its own weights."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.pick, self.shapes, self.depth = random.Random(seed).choice, {}, 0
        self.width, self.decodes = self.pick([64, 72, 128]), self.pick([False, False, True])
        self.table, self.lookup = nn.Embedding(VOCABULARY, self.width), self.pick([None] * 5 + LOOKUPS)
        kinds = [self.plain, self.gated, self.parallel, self.mixture]
        self.steps = [self.attention()] * self.decodes + [self.pick(kinds)() for _ in range(self.pick([1, 2]))]
        self.has_head = self.pick([False, True])

    def parameter(self, *shape, scale=1.0, mean=0.0):
        """The name of a new one, or at times of one that is in use."""
        known = self.shapes.setdefault((shape, mean), [])
        if not known or self.pick(range(5)):
            known.append(f"p{len(self._parameters)}")
            setattr(self, known[-1], nn.Parameter(torch.randn(shape) * scale + mean))
            return known[-1]
        return self.pick(known)

    def shown(self, step):
        """At times its value is an output too."""
        if self.pick(range(8)):
            return lambda m, x, out: step(m, x)
        return lambda m, x, out: out.append(step(m, x)) or out[-1]

    def norm(self):
        function, gain = self.pick(NORMS), self.parameter(self.width, scale=0.2, mean=1.0)
        shift = self.parameter(self.width, scale=0.2)
        return self.shown(lambda m, x: function(x, getattr(m, gain), getattr(m, shift)))

    def linear(self, K, N, spelling=None):
        (function, transposed), self.depth = spelling or self.pick(PRODUCTS), self.depth + 1
        weight, bias = self.parameter(*((K, N) if transposed else (N, K)), scale=K**-0.5), self.parameter(N, scale=0.2)
        return self.shown(lambda m, x: function(x, getattr(m, weight), getattr(m, bias)))

    def block(self, inner, hidden):
        norm, down, total = self.norm(), self.linear(hidden, self.width), self.pick(SUMS)
        return lambda m, x, state, out: total(x, down(m, inner(m, norm(m, x, out), state, out), out))

    def plain(self):
        hidden = self.pick([64, 100])
        up, activation = self.linear(self.width, hidden), self.pick([*ACTIVATIONS, F.relu_])
        return self.block(lambda m, x, state, out: activation(up(m, x, out)), hidden)

    def gated(self):
        up, gate, activation = self.linear(self.width, 128), self.pick(GATES), self.pick(ACTIVATIONS)
        return self.block(lambda m, x, state, out: gate(up(m, x, out), activation), 64)

    def parallel(self):
        spelling, activation = self.pick([None, self.pick(PRODUCTS)]), self.pick(ACTIVATIONS)
        first, second, *others = (self.linear(self.width, 64, spelling) for _ in range(self.pick([2, 2, 3, 5])))
        is_changed = self.pick([False, False, False, True])

        def inner(m, x, state, out):
            x = x.clone() if is_changed else x
            y = activation(first(m, x, out))
            y = y * second(m, x.mul_(0.5) if is_changed else x, out)
            return sum((each(m, x, out) for each in others), y)

        return self.block(inner, 64)

    def mixture(self):
        stack, product = self.parameter(EXPERTS, 64, self.width, scale=self.width**-0.5), self.pick(STACKED)

        def inner(m, x, state, out):
            y = product(x.flatten(0, 1), getattr(m, stack), state["ids"].flatten() % EXPERTS)
            return y.reshape(*x.shape[:-1], -1)

        return self.block(inner, 64)

    def attention(self):
        spelling, pick = self.pick(PRODUCTS[:2]), self.pick
        linears = [self.linear(self.width, 32 * heads, spelling) for heads in (2 * HEADS, HEADS, HEADS)]
        rotaries = pick([[pick(ROTARIES)] * 2] * 3 + [[pick(ROTARIES), pick(ROTARIES)]])
        norms = pick([[NORMS[0]] * 2, [pick(NORMS)] * 2, [pick(NORMS), pick(NORMS)]])
        repeats = pick([[pick(REPEATS)] * 2] * 3 + [[pick(REPEATS), pick(REPEATS)]])
        gain, scale, twist = self.parameter(32, scale=0.2, mean=1.0), pick([None, 0.1]), pick(range(8))

        def inner(m, x, state, out):
            q, k, v = (each(m, x, out).view(x.shape[0], 1, -1, 32) for each in linears)
            q, k = (norm(y, getattr(m, gain), getattr(m, gain)).transpose(1, 2) for norm, y in zip(norms, (q, k)))  # noqa: B905
            q, k = (turn(y, state["cos"], state["sin"]) for turn, y in zip(rotaries, (q, k)))  # noqa: B905
            keys, values, position = state["keys"], state["values"], torch.arange(1, device=x.device) + state["length"]
            state["length"].add_(1)
            keys.index_copy_(2, position, k)
            if twist == 0:
                out.append(keys + 1)
            values.index_copy_(2, position - 1 if twist == 1 else position, v.transpose(1, 2))
            mask = torch.arange(SLOTS, device=x.device).view(1, 1, 1, -1) <= (state["length"] if twist == 2 else 3)
            keys, values = (repeat(y) for repeat, y in zip(repeats, (keys, values)))  # noqa: B905
            y = F.scaled_dot_product_attention(q, keys, values, mask.to(x.dtype) if twist == 3 else mask, scale=scale)
            return y.transpose(1, 2).flatten(2)

        return self.block(inner, 64 * HEADS)

    def example(self, dtype):
        def randn(*shape):
            return torch.randn(shape).to(DEVICE, dtype)

        B, T = self.pick([1, 2, 3]), 1 if self.decodes else self.pick([1, 4, 11])
        state = {name: randn(B, HEADS, SLOTS, 32) for name in ("keys", "values")}
        state |= {name: randn(1, 1, 1, 32).cos() for name in ("cos", "sin")}
        state |= {"ids": torch.randint(VOCABULARY, (B, T)).to(DEVICE), "length": torch.tensor(2, device=DEVICE)}
        return self.pick(LAYOUTS)(randn(B, T, self.width)), state

    def forward(self, x, state):
        x, out = x if self.lookup is None else self.lookup(self.table, state["ids"]), []
        for step in self.steps:
            x = step(self, x, state, out)
        return [F.linear(x, self.table.weight) if self.has_head else x, *out]


def outcome(model, x, state):
    state = copy.deepcopy(state)
    return model(x, state), state["keys"], state["values"], state["length"].float()


@torch.no_grad()
def check(seed, inductor=False):
    """Without Inductor, a CPU multiplies in the model's dtype, so that in float32 the least change of meaning shows."""
    torch.compiler.reset()
    model = RandomModel(seed)
    dtype = model.pick([torch.float32] * 4 + [torch.float16, torch.bfloat16])
    example, options = model.example(dtype), {"scheme": model.pick(["int4"] * 4 + ["int8", "int3", "nf4", "e8p4"])}
    small = qcompile.quantize(copy.deepcopy(model.to(DEVICE, dtype)), example, **options)
    twin, dynamic = qcompile.dequantize(small), model.pick([False, False, True])
    fast = compiled(small) if model.pick([False, True]) else compiled(model, options=options, dynamic=dynamic)
    with contextlib.ExitStack() as stack:
        if not inductor:
            stack.enter_context(patch.object(entry, "compile_fx", lambda module, *_, **__: module.forward))
            stack.enter_context(patch.object(cpu, "linear", reference.linear))
        allowed = tolerance(dtype, DEVICE if inductor else "cuda", layers=model.depth + 2) * 3
        for name, candidate in (("eager", small), ("compiled", fast)):
            error = compare_outputs(outcome(twin, *example), outcome(candidate, *example)).relative_error
            assert error < allowed, f"seed {seed}, {name}, {dtype}: {error:.1e} from the twin; {allowed:.1e} is allowed"


if __name__ == "__main__":
    first, count, failures = int(sys.argv[1]), int(sys.argv[2]), 0
    for each in range(first, first + count):
        try:
            check(each, inductor=each % 50 == 49)
        except Exception as error:
            failures += 1
            print(f"seed {each}: {error!r:.300}", flush=True)
    sys.exit(f"{failures} of {count} graphs failed" if failures else print(f"{count} graphs match their twins"))
