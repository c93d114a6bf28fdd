"""The ways to run a model that the benchmarks compare. Each gives a function that takes a number of steps."""

import contextlib
import functools
import gc
import io
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torch._inductor.config
import transformers
from loading import write_gptq
from shapes import DEVICE, DTYPES, MIXTURES, MODELS, UNTUNED
from timing import Graph, one_thread
from torch import Tensor

import qcompile
from qcompile.bench.loops import ROOM, Run, Steps, backend_of, own_loop
from qcompile.bench.measuring import seconds
from qcompile.bench.peers import torchao_int4
from qcompile.cli.generate import answer


def floats(name: str, layers: int | None = None, vocabulary: int | None = None, dtype: str = DTYPES[0]) -> Any:
    """An unmodified transformers model with random weights."""
    torch.manual_seed(0)
    given = {"num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes = (MODELS | MIXTURES | UNTUNED)[name] | {key: size for key, size in given.items() if size}
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(**sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    model.generation_config = transformers.GenerationConfig(do_sample=False)
    return model


@one_thread()
def build(name: str, weights: str, layers: int | None = None, vocabulary: int | None = None) -> tuple[Any, float]:
    """The model, quantized as `weights` says, and the seconds that quantizing took."""
    if weights.startswith("qcompile GPTQ"):
        with tempfile.TemporaryDirectory() as directory:
            write_gptq(Path(directory), name, "act-order" in weights)
            tables = {"*embed_tokens": {"scheme": "int8"}, "lm_head": {"scheme": "int8"}}  # as by default
            return qcompile.load(directory, device=DEVICE, dtype=torch.bfloat16, overrides=tables), 0.0
    (weights, *settings), quantizing = weights.split(", "), 0.0
    model = floats(name, layers, vocabulary, weights if weights in DTYPES else DTYPES[0])
    if settings:
        model.set_experts_implementation(settings[0])
    if "tuned" in settings:  # Inductor then fuses the choice of experts into their products.
        torch._inductor.config.coordinate_descent_tuning = True
    if weights == "torchao int4":
        torchao_int4(model)
    elif weights.startswith("qcompile"):
        quantizing = seconds(lambda: qcompile.quantize(model, scheme=weights.split()[1]))
    gc.collect()
    torch.cuda.empty_cache()
    return model, quantizing


def one_graph(model: Any, prompt: Tensor) -> Run:
    """The step and its sampling compiled together, inside one hand-made CUDA graph: a peer at its best."""
    state = Steps(model, prompt)

    @torch.compile(backend=backend_of(model), fullgraph=True)
    def step() -> None:
        state.token.copy_(model(state.token, **state.arguments).logits.argmax(-1))
        state.position.add_(1)

    graph = Graph(step)

    def run(count: int) -> None:
        state.rewind()
        for _ in range(count):
            graph.replay()

    return run


def prefill(model: Any, prompt: Tensor) -> Run:
    """Each step reads the whole prompt into a new cache, and gives the next token's logits. One CUDA graph."""
    fast = torch.compile(model, backend=backend_of(model), fullgraph=True)
    graph = Graph(lambda: fast(prompt, logits_to_keep=1))
    return lambda count: [graph.replay() for _ in range(count)]


def plain_prefill(model: Any, prompt: Tensor, eager: bool = False) -> Run:
    """The same with no CUDA graph: under `torch.compile` as it comes, unless it is `eager`."""
    fast = model if eager else torch.compile(model, backend=backend_of(model), dynamic=False)
    return lambda count: all(fast(prompt, logits_to_keep=1) is not None for _ in range(count))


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


def command_line(model: Any, prompt: Tensor) -> Run:
    """What `qcompile generate` does once it has loaded. Each token is a word."""
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(model.config.vocab_size)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))

    def run(count: int) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            answer(model, tokenizer, {"input_ids": prompt}, count)

    return run


@one_thread()
def onnx(model: Any, prompt: Tensor) -> Run:
    """Exported as by default, in onnxruntime-genai."""
    from genai_runs import exported  # needs that package

    return functools.partial(exported(model), prompt[0])


DRIVERS = {
    "one CUDA graph": one_graph,
    "prefill": prefill,
    "compiled prefill": plain_prefill,
    "eager prefill": functools.partial(plain_prefill, eager=True),
    "reduce-overhead loop": own_loop,
    "eager loop": functools.partial(own_loop, eager=True),
    "command line": command_line,
    "ONNX": onnx,
    "model.generate": model_generate,
    "qcompile.generate": qcompile_generate,
    "qcompile.generate, sampling": qcompile_sample,
}
