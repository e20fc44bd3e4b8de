"""A tokenizer on transformers' implementation."""

import itertools
import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from klts.errors import KltsError, get_first_line
from klts.text.tokenizer import BREAK, REPLACEMENT_CHARACTER, Tokenizer, TokenOffsets


def load_transformers_tokenizer(directory: Path) -> Any:
    from transformers import AutoTokenizer  # slow to import

    try:
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # the Rust parser raises plain Exception
        raise KltsError(f"{directory}: cannot read the tokenizer: {get_first_line(error)}") from error


class TransformersTokenizer(Tokenizer):
    """Wraps `inner`, a tokenizer of transformers with a `tokenizers` backend."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self._backend = _enable_byte_fallback(inner.backend_tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size, self.eos_token_id = self._backend.get_vocab_size(), inner.eos_token_id
        # Byte-level vocabularies have no unknown characters, and name one of their other special tokens.
        is_distinct = inner.unk_token_id not in (inner.eos_token_id, inner.bos_token_id)
        self.unknown_token_id = inner.unk_token_id if is_distinct else None
        added_tokens, template = inner.added_tokens_decoder, str(inner.chat_template or "")
        self.hidden_tokens = {
            i: token.content for i, token in added_tokens.items() if token.special and i != self.unknown_token_id
        }
        # Some chat markers, such as <tool_call>, are not flagged as special.
        marker_ids = {i for i, token in added_tokens.items() if token.content.strip() and token.content in template}
        self._control_ids = {*inner.all_special_ids, *self.hidden_tokens, *marker_ids}

    def compute_offsets(self, text: str) -> TokenOffsets:
        encoding = self._backend.encode(text, add_special_tokens=False)
        offsets, unknown_count, breaks = encoding.offsets, 0, []
        ends = [end for _, end in offsets]
        for token, (start, end) in zip(encoding.ids, offsets, strict=True):
            if token not in self._control_ids:
                continue
            spelt = text[start:end]
            if token == self.unknown_token_id and self._decode([token]) not in spelt:
                unknown_count += len(spelt.strip())
            else:
                breaks.append(end - len(spelt.lstrip()) + 1)
                # It is kept or truncated whole, and counts for the tokens that it becomes.
                ends += [start] * len(self._encode_continuation(text[breaks[-1] : end] or " "))
        return TokenOffsets(sorted(ends), unknown_count, breaks)

    def decode_incrementally(self, token_ids: list[int]) -> list[str]:
        stream, texts = DecodeStream(skip_special_tokens=False), []
        for token in token_ids:
            try:
                texts.append(stream.step(self._backend, token) or "")
            except Exception:  # an invalid character makes a byte-fallback decoder retract earlier bytes
                stream = DecodeStream(skip_special_tokens=False)
                texts.append(REPLACEMENT_CHARACTER + (stream.step(self._backend, token) or ""))
        return texts

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        first, *rest = text.split(BREAK)
        encoding = self._backend.encode(first, add_special_tokens=add_special_tokens)
        if not rest:
            # With an empty prompt, a language model starts from the token between documents.
            return encoding.ids or ([self.eos_token_id or 0] if add_special_tokens else [])
        suffix_length = len(list(itertools.takewhile(lambda part: part is None, reversed(encoding.sequence_ids))))
        ids, cut = encoding.ids, len(encoding.ids) - suffix_length
        return ids[:cut] + [token for segment in rest for token in self._encode_continuation(segment)] + ids[cut:]

    def _encode_continuation(self, segment: str) -> list[int]:
        encoding = self._backend.encode(segment, add_special_tokens=False)
        # SentencePiece models start every text with a space, which the middle of a word does not have.
        return encoding.ids[encoding.tokens[:1] == ["▁"] and not segment[0].isspace() :]

    def _decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)


def _enable_byte_fallback(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """transformers builds every T5 tokenizer without byte fallback, even if its vocabulary has the byte tokens."""
    if not isinstance(backend.model, tokenizers.models.Unigram) or backend.token_to_id("<0xFF>") is None:
        return backend
    state = json.loads(backend.to_str())
    state["model"]["byte_fallback"] = True
    state["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, state["decoder"]]}
    return tokenizers.Tokenizer.from_str(json.dumps(state))
