"""Tiny models of many architectures with random weights, some small real ones, and an input for each."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_map_only

Built = tuple[nn.Module, Any]

# The value for each of the names that configs give a size.
SIZES = {
    128: "hidden_size d_model n_embd n_embed dim embedding_size emb_dim word_embed_proj_dim projection_dim"
    " pooler_hidden_size output_hidden_size moe_intermediate_size shared_expert_intermediate_size"
    " shared_intermediate_size expert_ffn_hidden_size pooler_output_size",
    256: "intermediate_size intermediate_size_mlp ffn_dim d_ff hidden_dim n_inner encoder_ffn_dim decoder_ffn_dim dff"
    " ffn_hidden_size d_inner",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers"
    " num_encoder_layers",
    # Each token takes every expert, so that no rounding can change the choice.
    4: "num_experts_per_tok num_experts num_local_experts n_routed_experts num_attention_heads num_key_value_heads"
    " n_head n_heads num_heads encoder_attention_heads decoder_attention_heads linear_num_key_heads"
    " linear_num_value_heads",
    32: "head_dim d_kv d_head rotary_dim kv_channels v_head_dim image_size linear_key_head_dim linear_value_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim max_source_positions",
    64: "q_lora_rank kv_lora_rank",
    8: "patch_size",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id decoder_start_token_id",
    0: "pad_token_id",
    512: "vocab_size",
}
CHANGES: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 8},
    "phimoe": {"num_experts_per_tok": 2},
    "qwen3_next": {"num_hidden_layers": 4},
    "swin": {"embed_dim": 64, "depths": [1, 1], "num_heads": [2, 4], "patch_size": 2, "window_size": 4},
    "convnext": {"hidden_sizes": [64, 128], "depths": [1, 1], "num_stages": 2, "patch_size": 4},
    "wav2vec2": {"conv_dim": [64] * 7, "num_conv_pos_embeddings": 16},
}


def _smaller(config: Any) -> dict[str, Any]:
    held = config.to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if isinstance(held.get(name), int)}
    return sizes | {name: _smaller(getattr(config, name)) for name in config.sub_configs if getattr(config, name)}


def _ids() -> torch.Tensor:
    return torch.randint(3, 500, (2, 12))


INPUTS: dict[str, Callable[[], dict[str, Any]]] = {
    "decoder": lambda: {"input_ids": _ids(), "use_cache": False},
    "encoder": lambda: {"input_ids": _ids()},
    "encoder-decoder": lambda: {"input_ids": _ids(), "decoder_input_ids": _ids(), "use_cache": False},
    "vision": lambda: {"pixel_values": torch.randn(2, 3, 32, 32)},
    "text and vision": lambda: INPUTS["encoder"]() | INPUTS["vision"](),
    "speech to text": lambda: {
        "input_features": torch.randn(2, 80, 32),
        "decoder_input_ids": _ids(),
        "use_cache": False,
    },
    "speech": lambda: {"input_values": torch.randn(2, 4000)},
}
INPUTS["experts"] = INPUTS["state space"] = INPUTS["decoder"]
HEADS = {
    **dict.fromkeys(["decoder", "experts", "state space"], transformers.AutoModelForCausalLM),
    "encoder-decoder": transformers.AutoModelForSeq2SeqLM,
    "speech to text": transformers.AutoModelForSpeechSeq2Seq,
}
FAMILIES = {
    "decoder": "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gptj gpt_neo gpt_neox gpt_bigcode opt"
    " bloom falcon mpt olmo2 granite cohere stablelm starcoder2 glm4 smollm3",
    "experts": "mixtral qwen2_moe qwen3_moe olmoe deepseek_v3 gpt_oss granitemoe phimoe glm4_moe llama4_text"
    " qwen3_next jamba",
    "state space": "mamba mamba2",
    "encoder": "bert roberta distilbert albert electra deberta-v2 modernbert mpnet xlnet",
    "encoder-decoder": "t5 mt5 bart marian m2m_100 switch_transformers",
    "speech to text": "whisper",
    "speech": "wav2vec2",
    "vision": "vit dinov2 beit swin convnext",
    "text and vision": "clip siglip",
}
PRETRAINED = {
    "distilbert/distilgpt2": "decoder",
    "sentence-transformers/all-MiniLM-L6-v2": "encoder",
    "FacebookAI/roberta-base": "encoder",
    "google-t5/t5-small": "encoder-decoder",
    "openai/whisper-tiny": "speech to text",
    "facebook/dinov2-small": "vision",
}


def _from_transformers(family: str, kind: str) -> Built:
    sizes = _smaller(transformers.AutoConfig.for_model(family)) | CHANGES.get(family, {})
    config = transformers.AutoConfig.for_model(family, **sizes)
    return HEADS.get(kind, transformers.AutoModel).from_config(config, dtype=torch.float32), INPUTS[kind]()


def _pretrained(name: str, kind: str) -> Built:
    sizes = {"pixel_values": (1, 3, 224, 224), "input_features": (2, 80, 3000)}
    example = {key: torch.randn(sizes[key]) if key in sizes else each for key, each in INPUTS[kind]().items()}
    return HEADS.get(kind, transformers.AutoModel).from_pretrained(name, dtype=torch.float32), example


def _diffusion_transformer() -> Built:
    import diffusers

    sizes = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 2, "sample_size": 8}
    labels = {"timestep": torch.tensor([3, 700]), "class_labels": torch.tensor([1, 2]), "return_dict": False}
    return diffusers.DiTTransformer2DModel(**sizes), {"hidden_states": torch.randn(2, 4, 8, 8)} | labels


def _rows(count: int) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(count, 2, 12, 128))


def _encoder() -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)


# By name: the kind, and what builds it.
MODELS: dict[str, tuple[str, Callable[[], Built]]] = {
    **{
        family: (kind, functools.partial(_from_transformers, family, kind))
        for kind, families in FAMILIES.items()
        for family in families.split()
    },
    "DiT": ("diffusion", _diffusion_transformer),
    "nn.Sequential": (
        "torch.nn",
        lambda: (nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64)), _rows(1)),
    ),
    "nn.TransformerEncoder": ("torch.nn", lambda: (_encoder(), _rows(1))),
    "nn.Transformer": ("torch.nn", lambda: (nn.Transformer(128, 4, 1, 1, 256, batch_first=True), _rows(2))),
    **{name: (kind, functools.partial(_pretrained, name, kind)) for name, kind in PRETRAINED.items()},
}


def build(name: str, device: str = "cpu") -> Built:
    """Vectors and matrices that start as constants get noise, so that no dropped gain or bias can pass."""
    torch.manual_seed(0)
    model, example = MODELS[name][1]()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.numel() > 1 and parameter.std() == 0:
                parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.ndim == 1 else 0.02)
    return model.to(device).eval(), tree_map_only(torch.Tensor, lambda each: each.to(device), example)
