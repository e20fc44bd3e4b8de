"""ByT5's vocabulary, for which transformers has no fast tokenizer."""

from typing import Any

import tokenizers
from tokenizers import decoders

_SENTINEL_COUNT = 125


def build_byte_tokenizer() -> Any:
    """Returns a tokenizer of transformers with three special tokens, the 256 bytes, and the sentinels."""
    from transformers import PreTrainedTokenizerFast  # slow to import

    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokens = [*special.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, [], byte_fallback=True))
    backend.add_special_tokens([*special.values(), *(f"<extra_id_{i}>" for i in range(_SENTINEL_COUNT))])
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special)
