"""The tokenizer interface. It guarantees that users' text never becomes a control token."""

import abc
from collections.abc import Collection
from typing import NamedTuple, Protocol

from klts.errors import KltsError

# No token may span this marker. It is a Unicode noncharacter, reserved for internal use.
BREAK = "\ufdd0"
REPLACEMENT_CHARACTER = "\ufffd"
_MAX_INCOMPLETE_BYTES = 3  # of one UTF-8 character


class TokenOffsets(NamedTuple):
    """The tokenization of a user's text, in character offsets."""

    ends: list[int]  # of each token
    unknown_character_count: int  # characters that became the unknown token
    breaks: list[int]  # where a BREAK keeps the text from spelling a control token


class Vocabulary(Protocol):
    """What `PromptBuilder` needs of a tokenizer."""

    @property
    def exceeds_embedding(self) -> bool:
        """Whether `encode` may refuse a text for a token that the model lacks."""

    def compute_offsets(self, text: str) -> TokenOffsets:
        """Tokenizes a user's text by itself."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of a whole prompt, with no token across a BREAK."""


class Tokenizer(abc.ABC):
    """Converts between text and ids.

    Attributes:
      size: the number of tokens.
      embedding_size: the number of tokens that the model has, if known.
      is_byte_level: whether every token is one byte.
      eos_token_id: the tokenizer's end token.
      unknown_token_id: the token for characters outside the vocabulary.
      hidden_tokens: the text of each special token that `decode` omits, by id.
    """

    size: int
    embedding_size: int | None = None
    is_byte_level: bool = False
    eos_token_id: int | None
    unknown_token_id: int | None
    hidden_tokens: dict[int, str]

    @abc.abstractmethod
    def compute_offsets(self, text: str) -> TokenOffsets:
        """Tokenizes a user's text by itself."""

    @abc.abstractmethod
    def decode_incrementally(self, token_ids: list[int]) -> list[str]:
        """Returns the text that each token adds. A character of several tokens goes to the last of them."""

    @abc.abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abc.abstractmethod
    def _decode(self, token_ids: list[int]) -> str:
        """Returns the text with all special tokens."""

    @property
    def exceeds_embedding(self) -> bool:
        return self.size > (self.embedding_size or self.size)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of a whole prompt, with no token across a BREAK."""
        token_ids = self._encode(text, add_special_tokens)
        if self.embedding_size and (highest_id := max(token_ids, default=0)) >= self.embedding_size:
            token = f"the token {self._decode([highest_id])!r} has id {highest_id}"
            raise KltsError(f"{token}, but the model's embedding has only {self.embedding_size} rows")
        return token_ids

    def decode(self, token_ids: list[int], visible_ids: Collection[int] = ()) -> str:
        """Returns the text without special tokens, except for the unknown token and `visible_ids`."""
        return self._decode([i for i in token_ids if i not in self.hidden_tokens or i in visible_ids])

    def decode_complete_characters(self, token_ids: list[int], visible_ids: Collection[int] = ()) -> str:
        """Like `decode`, but omits a multi-byte character that the last tokens leave incomplete."""
        text = self.decode(token_ids, visible_ids)
        if not text.endswith(REPLACEMENT_CHARACTER):
            return text
        # A byte-fallback decoder replaces a whole run of byte tokens, including its complete characters.
        shorter = (self.decode(token_ids[:-count], visible_ids) for count in range(1, _MAX_INCOMPLETE_BYTES + 1))
        return max((candidate.rstrip(REPLACEMENT_CHARACTER) for candidate in (text, *shorter)), key=len)
