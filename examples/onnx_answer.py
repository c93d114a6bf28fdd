"""From a PyTorch model to an answer from ONNX Runtime. Needs the transformers and onnxruntime extras."""

import os
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qcompile

name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
settings = {"padding": True, "return_token_type_ids": False}

with tempfile.TemporaryDirectory() as directory:
    example = dict(tokenizer(["An example.", "It shows the shapes."], return_tensors="pt", **settings))
    exported = qcompile.export_onnx(model, example, f"{directory}/model.onnx")
    texts = ["A wonderful film.", "I want those two hours back.", "Dull."]
    inputs = dict(tokenizer(texts, return_tensors="np", **settings))
    (logits,) = onnxruntime.InferenceSession(exported.path).run(["logits"], inputs)

for text, label in zip(texts, logits.argmax(1), strict=True):
    print(f"{text} {model.config.id2label[label]}")
