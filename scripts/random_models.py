"""Model directories with random weights in real shapes, for machines with no model hub."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from klts.models.loader import resolve_dtype, save_tensors
from klts.models.registry import build_model

_T5 = {"model_type": "t5", "vocab_size": 32128, "d_kv": 64, "feed_forward_proj": "gated-gelu"}
_T5 |= {
    "tie_word_embeddings": False,
    "decoder_start_token_id": 0,
    "architectures": ["T5ForConditionalGeneration"],
}
_LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "architectures": ["LlamaForCausalLM"]}
_LLAMA_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")

SHAPES = {
    "flan-t5-small": _T5 | {"d_model": 512, "d_ff": 1024, "num_layers": 8, "num_heads": 6},
    "flan-t5-xl": _T5 | {"d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32},
    "llama-1b": _LLAMA | dict(zip(_LLAMA_SIZES, (128256, 2048, 8192, 16, 32), strict=True), num_key_value_heads=8),
    "llama-8b": _LLAMA | dict(zip(_LLAMA_SIZES, (128256, 4096, 14336, 32, 32), strict=True), num_key_value_heads=8),
}


def make_random_tensor(size: tuple[int, ...], seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    values = np.ones(size) if len(size) == 1 else rng.standard_normal(size, np.float32) * size[-1] ** -0.5
    return values.astype(resolve_dtype("bfloat16"))


def write_random_model(shape: str, directory: Path) -> Path:
    config = SHAPES[shape] | {"eos_token_id": 1, "pad_token_id": 0}
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    sizes = dict(part for weight in build_model(config).get_weights().values() for part in weight.tensors.items())
    with ThreadPoolExecutor() as threads:
        tensors = dict(zip(sizes, threads.map(make_random_tensor, sizes.values(), itertools.count()), strict=True))
    save_tensors(tensors, directory / "model.safetensors", {"format": "pt"})

    words = ["<pad>", "</s>", "<unk>", *(f"w{i}" for i in range(3, config["vocab_size"]))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(directory)
    return directory
