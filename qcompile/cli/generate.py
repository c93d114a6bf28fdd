"""Load or quantize a language model, and stream its answer to a prompt."""

import argparse
import time
from typing import Any

import qcompile
from qcompile.cli import flags, models
from qcompile.plan.report import held_bytes, megabytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_whole_model(parser)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France, and what is it known for?")
    parser.add_argument("--max-new-tokens", type=flags.positive, default=128, help="default: 128")


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt")
    turn = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt", return_dict=True)


def answer(model: Any, tokenizer: Any, inputs: Any, limit: int) -> Any:
    """Prints each word as it comes."""
    streamer = models.import_transformers().TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    return qcompile.generate(model, **inputs, max_new_tokens=limit, streamer=streamer)


def run(arguments: argparse.Namespace) -> None:
    model = models.load_quantized(arguments)
    if not model.can_generate():
        raise ValueError(f"{arguments.model} is a {type(model).__name__}, which does not generate text")
    tokenizer = models.load_tokenizer(arguments.model)
    inputs = _encode(tokenizer, arguments.prompt).to(arguments.device)
    if not inputs.input_ids.numel():
        raise ValueError("the prompt is empty")
    models.announce("compiling")
    qcompile.generate(model, **inputs, max_new_tokens=2)
    start = time.perf_counter()
    output = answer(model, tokenizer, inputs, arguments.max_new_tokens)
    seconds = time.perf_counter() - start
    count = output.shape[1] - (1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1])
    before, after = (
        sum(map(size, model.parameters())) for size in (lambda each: each.numel() * each.itemsize, held_bytes)
    )
    print(f"\nsize: {megabytes(before)} -> {megabytes(after)}")
    print(f"speed: {count / seconds:.1f} tokens/s ({count} tokens on {arguments.device}, prompt included)")
