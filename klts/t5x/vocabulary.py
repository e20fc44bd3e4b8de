"""Adapts a seqio vocabulary, so that prompts and responses are those of `klts generate`."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import seqio

from klts.text.sentencepiece_tokenizer import SentencePieceTokenizer
from klts.text.tokenizer import BREAK, TokenOffsets

_load_tokenizer = functools.lru_cache(maxsize=4)(SentencePieceTokenizer)


class SeqioVocabulary:
    """Implements `klts.text.tokenizer.Vocabulary`. `add_eos` is that of the seqio feature."""

    exceeds_embedding = False

    def __init__(self, vocabulary: seqio.Vocabulary, add_eos: bool = False) -> None:
        self._vocabulary = vocabulary
        self._suffix = [vocabulary.eos_id] if add_eos else []
        is_sentencepiece = isinstance(vocabulary, seqio.SentencePieceVocabulary)
        self._tokenizer = _load_tokenizer(vocabulary.sp_model) if is_sentencepiece else None

    def compute_offsets(self, text: str) -> TokenOffsets:
        if self._tokenizer:
            return self._tokenizer.compute_offsets(text)
        # Without offsets, the tokens are assumed evenly spaced. `PromptBuilder` checks that the result fits.
        count = len(self._vocabulary.encode(text))
        return TokenOffsets([len(text) * (i + 1) // count for i in range(count)], 0, [])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._tokenizer:
            token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        else:
            token_ids = [token for segment in text.split(BREAK) for token in self._vocabulary.encode(segment)]
        return token_ids + self._suffix * add_special_tokens

    def strip_padding(self, token_ids: list[int]) -> list[int]:
        """Returns the tokens up to and including the end token."""
        eos_id = self._vocabulary.eos_id
        return token_ids[: token_ids.index(eos_id) + 1] if eos_id in token_ids else np.trim_zeros(token_ids, "b")

    def decode_incrementally(self, token_ids: list[int]) -> list[str]:
        if self._tokenizer:
            return self._tokenizer.decode_incrementally(token_ids)
        prefixes = [self.decode(token_ids[:count]) if count else "" for count in range(len(token_ids) + 1)]
        return [after[len(before) :] for before, after in itertools.pairwise(prefixes)]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text up to the end token, without special tokens except for the unknown token."""
        if not self._tokenizer:
            return str(self._vocabulary.decode(token_ids))
        ids, eos_id = list(token_ids), self._vocabulary.eos_id
        if eos_id in ids:
            return self._tokenizer.decode(ids[: ids.index(eos_id)]).strip()
        return self._tokenizer.decode_complete_characters(ids).strip()
