"""A tokenizer on the sentencepiece library, which gives the ids and text that T5X does."""

import codecs
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

from klts.errors import KltsError
from klts.text.tokenizer import BREAK, Tokenizer, TokenOffsets

SENTINEL_COUNT = 100
_SPACE = "▁"
_SENTINEL = re.compile(r"<extra_id_\d+>")


def read_model(path: Path) -> Any:
    """Returns the `ModelProto` in `path`."""
    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise KltsError(f"{path} is not a SentencePiece model") from error
    if not model.pieces:
        raise KltsError(f"{path} is not a SentencePiece model")
    return model


def count_extra_ids(model: Any, embedding_size: int) -> int:
    """Returns how many sentinels to append: T5's 100, unless `model` has them or the embedding has no rows for them."""
    has_sentinels = any(_SENTINEL.search(piece.piece) for piece in model.pieces)
    return 0 if has_sentinels or len(model.pieces) + SENTINEL_COUNT > embedding_size else SENTINEL_COUNT


def has_t5_options(model: Any) -> bool:
    """Whether `model` was trained like T5's own vocabulary, which transformers assumes of every T5."""
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    kinds = ModelProto.SentencePiece
    has_t5_ids = [piece.type for piece in model.pieces[:3]] == [kinds.CONTROL, kinds.CONTROL, kinds.UNKNOWN]
    has_t5_pieces = all(piece.type == kinds.NORMAL and "<extra_id_" not in piece.piece for piece in model.pieces[3:])
    has_t5_spaces = trainer.split_by_whitespace and normalizer.add_dummy_prefix and normalizer.remove_extra_whitespaces
    is_normalized_unigram = trainer.model_type == TrainerSpec.UNIGRAM and bool(normalizer.precompiled_charsmap)
    return has_t5_ids and has_t5_pieces and has_t5_spaces and is_normalized_unigram


def append_sentinels(model: Any, count: int) -> None:
    """Appends `count` sentinel pieces in descending order, as seqio does."""
    for index in reversed(range(count)):
        model.pieces.add(piece=f"{_SPACE}<extra_id_{index}>", score=0.0, type=ModelProto.SentencePiece.USER_DEFINED)


class SentencePieceTokenizer(Tokenizer):
    """Ends each prompt with the end token, as T5 expects.

    Args:
      model: a serialized `ModelProto`, including its sentinels.
      added_tokens: the text of each token that was added after the model's pieces, by id.
      special_ids: those of `added_tokens` that are control tokens.
    """

    def __init__(self, model: bytes, added_tokens: Mapping[int, str] = {}, special_ids: set[int] | None = None) -> None:
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._pieces: list[str] = processor.id_to_piece(list(range(len(processor))))
        self._added_tokens = {i: text for i, text in added_tokens.items() if i >= len(self._pieces)}
        self.size = max([len(self._pieces) - 1, *self._added_tokens]) + 1
        self.eos_token_id = processor.eos_id() if processor.eos_id() >= 0 else None
        self.unknown_token_id = processor.unk_id()
        control = {i: piece for i, piece in enumerate(self._pieces) if processor.is_control(i)}
        sentinels = {i: piece.lstrip(_SPACE) for i, piece in enumerate(self._pieces) if _SENTINEL.search(piece)}
        added_special = {i: text for i, text in self._added_tokens.items() if i in (special_ids or ())}
        self.hidden_tokens = control | sentinels | added_special
        # sentencepiece itself matches sentinels in a text, but none of these.
        self._literals = control | {processor.unk_id(): self._pieces[processor.unk_id()]} | self._added_tokens
        self._literal_ids = {text: i for i, text in self._literals.items()}
        self._literal_pattern = _compile_alternatives(list(self._literal_ids))
        self._control_pattern = _compile_alternatives([*self.hidden_tokens.values(), self._pieces[processor.unk_id()]])

    def compute_offsets(self, text: str) -> TokenOffsets:
        encoding = self._processor.encode(text, return_type="offset_mapping")
        ends, unknown_count = [], 0
        breaks = {match.start() + 1 for match in self._control_pattern.finditer(text)}
        for token, (start, end) in zip(encoding["ids"], encoding["offsets"], strict=True):
            # A lone space takes the next character with it, as in transformers' offsets.
            ends.append(end + (self._pieces[token] == _SPACE))
            if token == self.unknown_token_id:
                unknown_count += len(self._literal_pattern.sub("", text[start:end]).strip())
            elif token in self.hidden_tokens:  # possibly spelt with characters that normalization replaces
                breaks.add(end - len(text[start:end].lstrip()) + 1)
        return TokenOffsets(sorted(ends), unknown_count, sorted(breaks))

    def decode_incrementally(self, token_ids: list[int]) -> list[str]:
        decoder, texts = codecs.getincrementaldecoder("utf-8")("replace"), []
        for token in token_ids:
            piece = self._pieces[token] if token < len(self._pieces) else self._added_tokens.get(token, "")
            is_byte = token < len(self._pieces) and self._processor.is_byte(token)
            texts.append(decoder.decode(bytes.fromhex(piece[3:5]) if is_byte else piece.replace(_SPACE, " ").encode()))
        return [text.removeprefix(" ") if index == 0 else text for index, text in enumerate(texts)]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        token_ids = []
        for index, segment in enumerate(text.split(BREAK)):
            parts = self._literal_pattern.split(segment)  # text and literals alternate
            encoded = [[self._literal_ids[p]] if i % 2 else self._processor.encode(p) for i, p in enumerate(parts)]
            # SentencePiece starts every text with a space, which the middle of a word does not have.
            if index and [self._pieces[token] for token in encoded[0][:1]] == [_SPACE]:
                del encoded[0][0]
            token_ids += [token for part in encoded for token in part]
        return token_ids + ([self.eos_token_id] if add_special_tokens and self.eos_token_id is not None else [])

    def _decode(self, token_ids: list[int]) -> str:
        if any(token in self._literals or token >= len(self._pieces) for token in token_ids):
            return "".join(self.decode_incrementally(token_ids))
        return self._processor.decode(token_ids)


def _compile_alternatives(texts: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True)))})")
