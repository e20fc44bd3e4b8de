"""Tracks which pages are prefilled, so that a prefix that several prompts share is computed once. It imports no JAX."""

import bisect
import collections
import itertools
from collections.abc import Iterable

from klts.engine.batch_planner import BatchPlanner
from klts.engine.pages import BLOCK_SIZE, PAGE_SIZE, PagedPrompt, PageKey, PrefillBatch, PrefillChunk

MAX_PREFETCH_TOKENS = 4096  # of waiting prompts, which are prefilled while a batch decodes
MAX_LOOKAHEAD_PROMPTS = 256  # waiting prompts that may fill a prefill batch's free rows


class PrefixCache:
    """If it has a page, it has all earlier pages of that prompt. The model runner holds the arrays.

    Args:
      keeps_last_prompts: whether the last two prompts' pages stay for prompts that are not yet queued. A server must
        not keep them, since a client could time its requests to learn the start of the previous client's prompt.
    """

    def __init__(self, planner: BatchPlanner, keeps_last_prompts: bool = False) -> None:
        self._last_prompts: collections.deque[PagedPrompt] = collections.deque(maxlen=2 * keeps_last_prompts)
        self._planner, self._min_shared_pages = planner, planner.backend.min_shared_tokens // PAGE_SIZE
        self._budget_tokens = planner.kv_cache_bytes // 4 // planner.token_bytes
        self._batches: dict[PageKey, PrefillBatch] = {}  # a page keeps the memory of its whole batch allocated

    def plan_prefills(self, required: list[PagedPrompt], waiting: Iterable[PagedPrompt] = ()) -> list[PrefillBatch]:
        """Returns the batches that complete `required` and the first of `waiting`. Each may read earlier ones."""
        self._last_prompts.extend(required)
        upcoming = list(itertools.islice(waiting, MAX_LOOKAHEAD_PROMPTS))
        prefetched_keys: set[PageKey] = set()
        prompts, batches = list(required), []
        for prompt in upcoming:
            prefetched_keys.update(prompt.page_keys)
            if PAGE_SIZE * len(prefetched_keys) > min(MAX_PREFETCH_TOKENS, self._budget_tokens):
                break
            prompts.append(prompt)
        while needed := self._get_independent_chunks(prompts):
            optional = self._get_independent_chunks(p for p in upcoming if self._needs_one_chunk(p))
            chunks = needed | {key: chunk for key, chunk in optional.items() if key not in needed}
            while next(iter(chunks), None) in needed:
                batches.append(batch := self._planner.plan_prefill_batch(list(chunks.values())))
                for chunk in batch.chunks:
                    self._batches |= {key: batch for key in chunk.page_keys if key not in self._batches}
                    del chunks[self._get_sharing_key(chunk)]
        return batches

    def release_pages(self, needed: Iterable[PagedPrompt]) -> list[PageKey]:
        """Drops and returns the pages that `needed` lack. Mere prefixes of them are kept in order, within a budget."""
        kept: set[PageKey] = set()
        pinned: set[PrefillBatch] = set()
        for prompt in itertools.chain(needed, self._last_prompts):
            keys = prompt.page_keys[: self._count_cached_pages(prompt)]
            if keys and keys[-1] not in kept:
                batches = pinned if keys == prompt.page_keys else pinned | {self._batches[key] for key in keys}
                if sum(max(batch.row_count * batch.length, BLOCK_SIZE) for batch in batches) <= self._budget_tokens:
                    pinned = batches
                    kept.update(keys)
        released = [key for key in self._batches if key not in kept]
        self._batches = {key: batch for key, batch in self._batches.items() if key in kept}
        return released

    def _count_cached_pages(self, prompt: PagedPrompt) -> int:
        """Returns 0 for a prefix that is too short to repay attending to it separately."""
        count = bisect.bisect(prompt.page_keys, False, key=lambda key: key not in self._batches)
        return count if count >= min(self._min_shared_pages, len(prompt.page_keys)) else 0

    def _needs_one_chunk(self, prompt: PagedPrompt) -> bool:
        missing_count = len(prompt.token_ids) - PAGE_SIZE * self._count_cached_pages(prompt)
        return not prompt.is_causal or missing_count <= BLOCK_SIZE

    def _get_independent_chunks(self, prompts: Iterable[PagedPrompt]) -> dict[PageKey, PrefillChunk]:
        """Returns each prompt's next chunk, unless it can soon reuse the pages of an earlier prompt's."""
        chunks: dict[PageKey, PrefillChunk] = {}
        for prompt in prompts:
            start = self._count_cached_pages(prompt)
            # In chunks, attention needs memory in proportion to the length.
            stop = start + BLOCK_SIZE // PAGE_SIZE if prompt.is_causal else len(prompt.page_keys)
            if token_ids := prompt.token_ids[PAGE_SIZE * start : PAGE_SIZE * stop]:
                chunk = PrefillChunk(token_ids, prompt.page_keys[start:stop], prompt.page_keys[:start])
                chunks.setdefault(self._get_sharing_key(chunk), chunk)
        return chunks

    def _get_sharing_key(self, chunk: PrefillChunk) -> PageKey:
        return chunk.page_keys[: self._min_shared_pages][-1]
