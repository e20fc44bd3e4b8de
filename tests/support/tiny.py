"""Tiny random models of every family. scripts/record_transformers.py runs the same ones in transformers."""

import json

import numpy as np
import tokenizers

from klts.models.loader import save_tensors
from klts.models.registry import build_model

SPECIAL = ["<eos>", "<start>", "<end>"]  # after the 256 bytes, so that id 0 is a real token
EOS, START, END = 256, 257, 258
VOCAB = 259
CHAT = (
    "<start>{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

_T5 = {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4}
_T5 |= {"model_type": "t5", "decoder_start_token_id": 0, "relative_attention_max_distance": 20}
_GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA |= {"model_type": "llama", "num_key_value_heads": 2, "max_position_embeddings": 2048}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = _LLAMA | {"head_dim": 16, "sliding_window": 6, "query_pre_attn_scalar": 12}
_TEXT = {"vocab_size": VOCAB, "eos_token_id": EOS, "bos_token_id": START, "pad_token_id": EOS}
_T5GEMMA = _TEXT | _GEMMA | {"model_type": "t5_gemma_module", "attn_logit_softcapping": 2.0}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
_GEMMA4 = _LLAMA | {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16, "sliding_window": 6}
_GEMMA4 |= {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 4.0,
}
_LAYER_INPUTS = {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCAB}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.0, 4.0, 9.0]}
_YARN = {"rope_type": "yarn", "factor": 4.0}
_MINISTRAL_ROPE = _YARN | {"rope_theta": 1e4, "original_max_position_embeddings": 512, "llama_4_scaling_beta": 0.1}
_MINISTRAL_ROPE |= {"mscale": 2.0, "mscale_all_dim": 1.0, "beta_fast": 16.0}

CONFIGS = {
    "t5": _T5,
    "t5-1.1": _T5 | _GATED,
    "mt5": _T5 | _GATED | {"model_type": "mt5", "num_decoder_layers": 1},
    "llama2": _LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}, "attention_bias": True, "mlp_bias": True},
    "llama3": _LLAMA
    | {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 128}, "tie_word_embeddings": True},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 6},
    "ministral": _LLAMA
    | {
        "model_type": "mistral",
        "head_dim": 8,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2": _LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 1e6},
    "gemma2": _GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gpt2": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 1280},
    "umt5": _T5 | _GATED | {"model_type": "umt5"},
    "byt5": _T5 | _GATED | {"num_layers": 3, "num_decoder_layers": 1, "vocab_size": 384},
    "t5gemma": {
        "model_type": "t5gemma",
        "encoder": _T5GEMMA | {"hidden_size": 24, "num_hidden_layers": 3, "num_key_value_heads": 4},
        "decoder": _T5GEMMA | {"attention_bias": True, "final_logit_softcapping": 4.0},
    },
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "text_config": _TEXT | _GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2},
        "vision_config": _VISION,
    },
    "mistral3-multimodal": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "vision_config": _VISION | {"model_type": "pixtral"},
        "text_config": _TEXT
        | _LLAMA
        | {"model_type": "ministral3", "head_dim": 16, "rope_parameters": _MINISTRAL_ROPE},
    },
    "gemma4": _GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4-multimodal": {
        "model_type": "gemma4",
        "text_config": _TEXT | _GEMMA4 | _LAYER_INPUTS | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    },
    "smollm3": _LLAMA
    | {"model_type": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6},
    "granite": _LLAMA | _MULTIPLIERS | {"model_type": "granite", "mlp_bias": True},
    "phi3": _LLAMA | {"model_type": "phi3", "sliding_window": 6},
    "phi4": _LLAMA
    | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 512,
        "rope_scaling": _LONGROPE,
    },
    "qwen3-yarn": _LLAMA
    | {"model_type": "qwen3", "head_dim": 32, "rope_scaling": _YARN | {"original_max_position_embeddings": 32}},
}


def tensors(config):
    rng = np.random.RandomState(0)  # unlike Generator, its stream never changes
    shapes = sorted(part for weight in build_model(config).get_weights().values() for part in weight.tensors.items())
    return {
        name: (1 + 0.2 * rng.randn(*shape) if len(shape) == 1 else 0.2 * rng.randn(*shape)).astype(np.float32)
        for name, shape in shapes
    }


def write(family, directory, chat=False, edit=None, **changes):
    """Writes a model directory. `edit` may change the tensors in place."""
    config = _TEXT | CONFIGS[family]
    directory.mkdir(parents=True, exist_ok=True)
    weights = tensors(config)
    if family == "gemma4-multimodal":  # the two layouts in which such checkpoints are published
        weights = {name.replace("model.", "model.language_model.", 1): array for name, array in weights.items()}
    elif "text_config" in config:
        weights = {f"language_model.{name}": array for name, array in weights.items()}
    if edit:
        edit(weights)
    (directory / "config.json").write_text(json.dumps(config | changes))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END]}))
    save_tensors(weights, directory / "model.safetensors", {"format": "pt"})

    if family == "byt5":
        (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))
        return directory
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    frame = "$A <eos>" if "t5" in family else "<start> $A"
    special = [("<eos>", EOS), ("<start>", START)]
    inner.post_processor = tokenizers.processors.TemplateProcessing(single=frame, special_tokens=special)
    inner.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings | ({"chat_template": CHAT} if chat else {})))
    return directory
