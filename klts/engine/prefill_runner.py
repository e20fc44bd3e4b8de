"""Runs prefills on the device, and holds their pages until the scheduler releases them."""

import collections
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from klts.engine import kv_cache
from klts.engine.kv_cache import PAGES_PER_BLOCK
from klts.engine.pages import PAGE_SIZE, PagedPrompt, PageKey, PrefillBatch, count_pages, get_past_capacity
from klts.layers.kv_cache import KVCache
from klts.models.base import Model, PastKV

_MAX_TOKENS_IN_THREAD = 4096  # a larger prefill runs in the calling thread, where Ctrl-C can interrupt it
_SKIPPED_ROW = 2**30


class Page(NamedTuple):
    blocks: Future[list[kv_cache.PageBlock]]  # of the prefill that computes it
    page_index: int


class PrefillRunner:
    def __init__(self, model: Model, params: PyTree, pages: dict[PageKey, Page] | None = None) -> None:
        """`pages` are an earlier runner's, and this one mutates that dict."""
        self._model, self._params, self._backend = model, params, model.block.backend
        # One program leaves a CPU's cores idle between its matrix products, so programs run concurrently. They start
        # in order, so one that waits for an earlier one's pages cannot deadlock.
        self._threads = ThreadPoolExecutor(self._backend.thread_count or 1)
        self._pages = {} if pages is None else pages

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def submit(self, batch: PrefillBatch) -> None:
        past_pages = {row: self.get_pages(chunk.past_keys) for row, chunk in enumerate(batch.chunks)}

        def prefill_into_blocks() -> list[kv_cache.PageBlock]:
            layers = self._prefill(batch, self._gather_past(batch, past_pages))[0]
            by_layer = [kv_cache.split_into_blocks(layer, self._backend) for layer in layers]
            return [list(block) for block in zip(*by_layer, strict=True)]

        blocks = self._start(prefill_into_blocks, batch.length)
        for row, chunk in enumerate(batch.chunks):
            for index, key in enumerate(chunk.page_keys, row * count_pages(batch.length)):
                self._pages.setdefault(key, Page(blocks, index))

    def get_pages(self, keys: Iterable[PageKey]) -> list[Page]:
        return [self._pages[key] for key in keys]

    def release(self, keys: Iterable[PageKey]) -> None:
        for key in keys:
            del self._pages[key]

    def copy_pages(self, pages_by_row: dict[int, list[Page]], layers: list[KVCache]) -> list[KVCache]:
        """Writes each row's pages consecutively into `layers`, which it consumes.

        That takes one call per block, or more if a page goes to several rows.
        """
        copies: dict[Any, np.ndarray] = collections.defaultdict(
            lambda: np.full((PAGES_PER_BLOCK, 2), _SKIPPED_ROW, np.int32)
        )
        use_counts: collections.Counter = collections.Counter()
        for row, pages in pages_by_row.items():
            for position, page in enumerate(pages):
                block, index = divmod(page.page_index, PAGES_PER_BLOCK)
                use_counts[page] += 1
                copies[page.blocks, block, use_counts[page]][index] = row, position * PAGE_SIZE
        for (blocks, block, _), targets in copies.items():
            layers = kv_cache.insert_pages(layers, blocks.result()[block], targets, self._backend)
        return layers

    def score_batch(self, batch: PrefillBatch, token_ids: np.ndarray) -> Future[np.ndarray]:
        """Gives an encoder-decoder's logits of `token_ids` as each row's first output token."""

        def score() -> np.ndarray:
            start: Any = np.full((batch.row_count, 1), self._model.split_prompt([])[1], np.int32)
            return np.asarray(self._model.forward(self._params, *self._prefill(batch, None), start))[:, 0, token_ids]

        return self._start(score, batch.length)

    def score_cached_prompt(self, prompt: PagedPrompt, next_token: int, token_ids: np.ndarray) -> Future[np.ndarray]:
        """Gives a decoder-only model's logits of `token_ids` after `prompt` and `next_token`, as one row."""
        pages, length = {0: self.get_pages(prompt.page_keys)}, len(prompt.token_ids)

        def score() -> np.ndarray:
            layers = self._gather_pages(pages, 1, get_past_capacity(len(prompt.page_keys)))
            inputs: Any = np.array([length], np.int32), np.array([[next_token]], np.int32)
            return np.asarray(self._model.forward(self._params, layers, *inputs))[:, 0, token_ids]

        return self._start(score, 1)

    def _start[T](self, function: Callable[[], T], length: int) -> Future[T]:
        if self._backend.thread_count and length <= _MAX_TOKENS_IN_THREAD:
            return self._threads.submit(lambda: jax.block_until_ready(function()))
        future: Future[T] = Future()
        future.set_result(function())
        return future

    def _gather_past(self, batch: PrefillBatch, pages_by_row: dict[int, list[Page]]) -> PastKV | None:
        if not batch.past_capacity:
            return None
        layers = self._gather_pages(pages_by_row, batch.row_count, batch.past_capacity)
        lengths = np.array([PAGE_SIZE * len(pages_by_row.get(row, ())) for row in range(batch.row_count)], np.int32)
        return PastKV(layers, self._backend.shard(lengths, "data"))

    def _gather_pages(self, pages_by_row: dict[int, list[Page]], row_count: int, capacity: int) -> list[KVCache]:
        dtype = self._params["embedding"].dtype
        return self.copy_pages(pages_by_row, kv_cache.allocate_layers((row_count,), 1, capacity, dtype, self._model))

    def _prefill(self, batch: PrefillBatch, past: PastKV | None) -> tuple[list[KVCache], Int[Array, " b"]]:
        tokens, lengths = np.zeros((batch.row_count, batch.length), np.int32), np.zeros(batch.row_count, np.int32)
        for row, chunk in enumerate(batch.chunks):
            tokens[row, : len(chunk.token_ids)], lengths[row] = chunk.token_ids, len(chunk.token_ids)
        token_array, length_array = (self._backend.shard(x, "data") for x in (tokens, lengths))
        return self._model.prefill(self._params, token_array, length_array, past), length_array
