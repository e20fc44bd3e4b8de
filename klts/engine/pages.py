"""Prompts as pages of tokens, which are the unit in which their KV cache is copied and shared."""

import dataclasses
import hashlib
from typing import NamedTuple, Self

from klts.buckets import round_up_to_bucket

TokenIds = tuple[int, ...]
PageKey = bytes  # a digest of all tokens that the page's keys and values depend on

PAGE_SIZE = 32
BLOCK_SIZE = 512  # tokens; a prefill's pages are stored in blocks, so that copying them is one program


class PagedPrompt(NamedTuple):
    token_ids: TokenIds
    page_keys: tuple[PageKey, ...]
    is_causal: bool  # a page depends only on those before it, as in a decoder-only model

    @classmethod
    def create(cls, token_ids: TokenIds, is_causal: bool) -> Self:
        digest, keys = hashlib.sha256(b"" if is_causal else repr(token_ids).encode()), []
        for start in range(0, len(token_ids), PAGE_SIZE):
            digest.update(repr(token_ids[start : start + PAGE_SIZE]).encode())
            keys.append(digest.digest())
        return cls(token_ids, tuple(keys), is_causal)


class PrefillChunk(NamedTuple):
    """Consecutive pages of a prompt, which attend to the cached pages `past_keys`."""

    token_ids: TokenIds
    page_keys: tuple[PageKey, ...] = ()
    past_keys: tuple[PageKey, ...] = ()

    @property
    def past_capacity(self) -> int:
        return get_past_capacity(len(self.past_keys))


@dataclasses.dataclass(frozen=True, eq=False)
class PrefillBatch:
    chunks: list[PrefillChunk]
    row_count: int  # rows beyond the chunks are padding
    length: int
    past_capacity: int  # in tokens; 0 if no chunk has cached pages


def count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_SIZE)


def get_past_capacity(page_count: int) -> int:
    return round_up_to_bucket(PAGE_SIZE * page_count, 2, BLOCK_SIZE) if page_count else 0
