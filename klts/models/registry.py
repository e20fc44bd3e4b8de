"""Maps a `config.json` to its architecture."""

import copy
from typing import Any

from klts.errors import KltsError, get_first_line
from klts.models.base import Model
from klts.models.gemma import Gemma
from klts.models.gemma4 import Gemma4
from klts.models.gpt2 import Gpt2
from klts.models.granite import Granite
from klts.models.llama import Llama
from klts.models.phi3 import Phi3
from klts.models.smollm3 import SmolLm3
from klts.models.t5 import T5
from klts.models.t5gemma import T5Gemma
from klts.models.umt5 import UmT5

MODEL_REGISTRY: dict[str, Any] = {
    **dict.fromkeys(["t5", "mt5"], T5),
    "umt5": UmT5,
    "t5gemma": T5Gemma,
    **dict.fromkeys(["llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3"], Llama),
    **dict.fromkeys(["gemma2", "gemma3_text"], Gemma),
    "gemma4_text": Gemma4,
    "granite": Granite,
    "phi3": Phi3,
    "smollm3": SmolLm3,
    "gpt2": Gpt2,
}
# Multimodal checkpoints, and the default type of the text model that klts runs of each.
TEXT_MODEL_TYPES = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "mistral"}


def get_text_config(raw_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of a multimodal checkpoint's text model, or else `raw_config`."""
    if (model_type := raw_config.get("model_type")) not in TEXT_MODEL_TYPES:
        return raw_config
    if not isinstance(raw_config.get("text_config"), dict):
        raise KltsError(f"config.json is not valid: a {model_type} needs a text_config")
    config = {"model_type": TEXT_MODEL_TYPES[model_type]} | raw_config["text_config"]
    config |= {name: raw_config[name] for name in ("quantization_config", "eos_token_id") if name in raw_config}
    # The outer model has the output layer, and Gemma 3's has no softcap.
    config["tie_word_embeddings"] = raw_config.get("tie_word_embeddings") is not False
    return config | ({"final_logit_softcapping": None} if model_type == "gemma3" else {})


def build_model(raw_config: dict[str, Any], has_own_head: bool = False) -> Model:
    """Returns the model that `raw_config` describes. What klts cannot run exactly is refused by name."""
    raw_config = get_text_config(raw_config)
    if (model_type := raw_config.get("model_type")) not in MODEL_REGISTRY:
        supported = ", ".join([*MODEL_REGISTRY, *TEXT_MODEL_TYPES])
        raise KltsError(
            f"the architecture {model_type!r}{_describe(raw_config)} is not supported; klts runs {supported}"
        )
    for name in filter(raw_config.get, ["quantization_config", *["per_layer_config"] * (model_type != "gemma4_text")]):
        raise KltsError(f"{name} is not implemented")
    if raw_config.get("is_causal") in (False, 0):
        raise KltsError("is_causal: false is not implemented")
    from transformers import AutoConfig  # slow to import, and not needed to refuse a model

    # transformers loads a Mistral that has `layer_types` as a Ministral, which slides in those layers only.
    renamed = {"model_type": "ministral"} if model_type == "mistral" and "layer_types" in raw_config else {}
    try:
        config = AutoConfig.for_model(**copy.deepcopy(raw_config) | renamed)
    except Exception as error:  # each config class has its own validation errors
        raise KltsError(f"config.json is not valid: {' '.join(str(error).split())[:300]}") from error
    # transformers reports every T5 as tied, so the file takes precedence.
    is_tied = raw_config.get("tie_word_embeddings", config.tie_word_embeddings) and not has_own_head
    try:
        return MODEL_REGISTRY[model_type].from_config(config, raw_config, bool(is_tied))
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise KltsError(f"config.json is not valid: {get_first_line(error)}") from error


def _describe(raw_config: dict[str, Any]) -> str:
    fields = raw_config | (raw_config["text_config"] if isinstance(raw_config.get("text_config"), dict) else {})
    names = " ".join(name for name, value in fields.items() if value) + str(fields.get("layer_types"))
    if any(word in names for word in ("linear_attention", "mamba", "hybrid", "full_attention_interval")):
        return ", a linear-attention hybrid,"
    return ", a mixture of experts," * ("experts" in names)
