"""Two turns of a chat, streamed. The second reuses the first one's KV cache."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import qcompile

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = qcompile.quantize(AutoModelForCausalLM.from_pretrained(name).to(device))
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

messages, cache = [], DynamicCache(config=model.config)
for question in ("What is the capital of France?", "And of Italy?"):
    messages.append({"role": "user", "content": question})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
    output = qcompile.generate(model, **inputs, max_new_tokens=40, past_key_values=cache, streamer=streamer)
    answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
