"""The ways to run a model that the benchmarks compare. Each gives a function that takes a number of steps."""

import gc
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
import transformers
from loading import write_gptq
from shapes import MIXTURES, MODELS
from timing import capture
from torch import Tensor

import qcompile
from qcompile.bench.loops import ROOM, Run, Steps, backend_of, own_loop
from qcompile.bench.peers import torchao_int4


def build(name: str, weights: str, layers: int | None = None) -> Any:
    """An unmodified transformers model with random weights, quantized as `weights` says."""
    torch.manual_seed(0)
    if weights.startswith("qcompile GPTQ"):
        with tempfile.TemporaryDirectory() as directory:
            write_gptq(Path(directory), name, "act-order" in weights)
            tables = {"*embed_tokens": {"scheme": "int8"}, "lm_head": {"scheme": "int8"}}  # as by default
            return qcompile.load(
                directory, device="cuda", dtype=None if "fp16" in weights else torch.bfloat16, overrides=tables
            )
    weights, *settings = weights.split(", ")
    sizes = (MODELS | MIXTURES)[name] | ({"num_hidden_layers": layers} if layers else {})
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig(do_sample=False)
    if settings:
        model.set_experts_implementation(settings[0])
    if "tuned" in settings:  # Inductor then fuses the choice of experts into their products.
        torch._inductor.config.coordinate_descent_tuning = True
    if weights == "torchao int4":
        torchao_int4(model)
    elif weights.startswith("qcompile"):
        qcompile.quantize(model, scheme=weights.split()[1])
    gc.collect()
    torch.cuda.empty_cache()
    return model


def one_graph(model: Any, prompt: Tensor) -> Run:
    """The step and its sampling compiled together, inside one hand-made CUDA graph: a peer at its best."""
    state = Steps(model, prompt)

    @torch.compile(backend=backend_of(model), fullgraph=True)
    def step() -> None:
        state.token.copy_(
            model(state.token, past_key_values=state.cache, position_ids=state.position).logits.argmax(-1)
        )
        state.position.add_(1)

    graph = capture(step)

    def run(count: int) -> None:
        state.rewind()
        for _ in range(count):
            graph.replay()

    return run


def prefill(model: Any, prompt: Tensor) -> Run:
    """Each step reads the whole prompt into a new cache, and gives the next token's logits. One CUDA graph."""
    fast = torch.compile(model, backend=backend_of(model), fullgraph=True)
    graph = capture(lambda: fast(prompt, logits_to_keep=1))
    return lambda count: [graph.replay() for _ in range(count)]


def model_generate(model: Any, prompt: Tensor) -> Run:
    """transformers' loop with a static cache. Left alone, it compiles the step with Inductor and CUDA graphs."""
    if backend_of(model) == "qcompile":
        model.compile(backend="qcompile")
    settings = {"cache_implementation": "static", "max_cache_len": prompt.shape[1] + ROOM}
    return lambda count: model.generate(prompt, max_new_tokens=count, **settings)


def qcompile_generate(model: Any, prompt: Tensor) -> Run:
    return lambda count: qcompile.generate(model, prompt, max_new_tokens=count)


def qcompile_sample(model: Any, prompt: Tensor) -> Run:
    """With Llama 3's own sampling settings."""
    return lambda count: qcompile.generate(
        model, prompt, max_new_tokens=count, do_sample=True, temperature=0.6, top_p=0.9
    )


DRIVERS = {
    "one CUDA graph": one_graph,
    "prefill": prefill,
    "reduce-overhead loop": own_loop,
    "model.generate": model_generate,
    "qcompile.generate": qcompile_generate,
    "qcompile.generate, sampling": qcompile_sample,
}
