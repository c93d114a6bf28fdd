"""Score a quantized model against the float one, on a text file."""

import argparse
import copy
from pathlib import Path
from typing import Any

from torch import Tensor

import qcompile
from qcompile import evaluation, texts
from qcompile.cli import flags, models
from qcompile.plan.report import average_bits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_whole_model(parser)
    parser.add_argument("text", type=Path, help="a UTF-8 file; for an encoder, each line is a passage")
    parser.add_argument("--tokens", type=flags.positive, default=8192, help="scored from its start; default: 8192")
    parser.add_argument("--window", type=flags.positive, default=1024, help="tokens read at a time; default: 1024")


def scored_windows(model: Any, tokenizer: Any, text: str, window: int, tokens: int) -> list[Tensor]:
    parts = [text] if model.can_generate() else dict.fromkeys(line.strip() for line in text.splitlines())
    return texts.first_tokens(texts.windows(model, tokenizer, parts, window), tokens)


def run(arguments: argparse.Namespace) -> None:
    options, text = flags.options(arguments), texts.read_text(arguments.text, arguments.tokens)
    floats = models.load_text_model(arguments.model, arguments.device)
    tokenizer = models.load_tokenizer(arguments.model)
    windows = scored_windows(floats, tokenizer, text, arguments.window, arguments.tokens)
    model = copy.deepcopy(floats, {id(parameter): parameter for parameter in floats.parameters()})
    models.announce("quantizing")
    qcompile.quantize(model, **options, **flags.whole_model(arguments, floats, tokenizer))
    models.announce("scoring")
    lines = {"bits a weight": f"{average_bits(model):.3f}", "tokens": str(sum(each.numel() for each in windows))}
    if floats.can_generate():
        scores = evaluation.language_scores(floats, model, windows)
        change = scores.perplexity / scores.float_perplexity - 1
        lines["perplexity"] = f"{scores.perplexity:.2f} (float {scores.float_perplexity:.2f}, {change:+.1%})"
        lines |= {"KL divergence": f"{scores.kl:.4f}", "top-1 agreement": f"{scores.top1_agreement:.1%}"}
    else:
        cosine, agreement = evaluation.encoder_scores(floats, model, windows)
        lines |= {"cosine similarity": f"{cosine:.5f}", "nearest-neighbour agreement": f"{agreement:.1%}"}
    print("\n".join(f"{name}: {figure}" for name, figure in lines.items()))
