"""`qcompile eval` and its scores."""

import copy
import math
import re

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from qcompile import evaluation, texts
from qcompile.cli.main import main
from support import DEVICE, quantized, tiny_llama

TEXT = "\n".join(" ".join(f"w{(7 * line + 3 * i) % 90}" for i in range(9 + line)) for line in range(12))


def word_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(99)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("w97 $A w98", None, [("w97", 97), ("w98", 98)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def saved(model, folder):
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT)
    return [str(folder), str(folder / "text.txt")]


def test_each_window_has_the_special_tokens_and_fits_the_model():
    found = texts.windows(tiny_llama(max_position_embeddings=4), word_tokenizer(), ["w1 w2 w3", "", "w4"], 100)
    assert [each.tolist() for each in found] == [[[97, 1, 2, 98]], [[97, 3, 98]], [[97, 4, 98]]]


@torch.no_grad()
def test_language_scores_are_those_of_torch_and_transformers():
    model, ids = tiny_llama(initializer_range=0.1), torch.randint(320, (1, 300), device=DEVICE)
    small = quantized(model)
    exact, close = model(ids, labels=ids), small(ids, labels=ids)
    first, second = (each.logits[0, :-1].log_softmax(-1) for each in (exact, close))
    kl, agreement = F.kl_div(second, first, log_target=True, reduction="batchmean"), first.argmax(1) == second.argmax(1)
    expected = math.exp(exact.loss), math.exp(close.loss), float(kl), float(agreement.float().mean())
    assert evaluation.language_scores(model, small, [ids]) == pytest.approx(expected, rel=1e-3)


def tiny_bert():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes)).eval()


def test_encoder_scores_tell_the_same_model_from_its_negation_and_from_another():
    model, passages = tiny_bert(), list(torch.randint(99, (20, 1, 5)))
    negated = copy.deepcopy(model)
    negated.encoder.layer[0].output.LayerNorm.weight.data.neg_()
    assert evaluation.encoder_scores(model, negated, passages) == pytest.approx((-1, 1))
    assert evaluation.encoder_scores(model, tiny_bert(), passages).neighbour_agreement < 0.8


def test_the_command_scores_a_decoder_however_the_file_was_saved(tmp_path, capsys):
    folder, text = saved(tiny_llama(num_hidden_layers=1, initializer_range=0.1), tmp_path)
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")

    def scores(*arguments):
        assert main(["eval", folder, *arguments, "--tokens", "150"]) == 0
        return {name: float(figure) for name, figure in re.findall(r"(.+): ([\d.]+)", capsys.readouterr().out)}

    plain = scores(text)
    assert plain == scores(str(tmp_path / "windows.txt"))
    assert plain["tokens"] == 150
    assert scores(text, "--calibration", text)["KL divergence"] < plain["KL divergence"]
    assert 3.4 < scores(text, "--bits", "3.5")["bits a weight"] <= 3.5


def test_the_command_scores_an_encoder(tmp_path, capsys):
    assert main(["eval", *saved(tiny_bert(), tmp_path)]) == 0
    assert re.search(r"cosine similarity: 0\.99\d+\nnearest-neighbour agreement: \d+", capsys.readouterr().out)


def test_texts_are_read_with_the_models_own_tokenizer(tmp_path):
    model = transformers.AutoModel.from_pretrained(saved(tiny_bert(), tmp_path)[0])
    examples = texts.windows(model, word_tokenizer(), [TEXT], 512)
    by_text, by_ids = (quantized(model, calibration=given).pooler.dense.weight for given in ([TEXT], examples))
    assert torch.equal(by_text.dequantize(), by_ids.dequantize())


@pytest.mark.parametrize(("content", "message"), [(b" \n", "is empty"), (b"caf\xe9", "not UTF-8"), (None, "No such")])
def test_a_bad_file_is_named_before_the_model_is_loaded(content, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    assert main(["eval", "./no/such/model", str(tmp_path / "text.txt")]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert "text.txt" in error
