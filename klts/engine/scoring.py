"""Computes the logits of chosen tokens as the first output token of prompts, for a judge."""

import contextlib
from concurrent.futures import Future

import numpy as np
from jaxtyping import Float, Int, PyTree

from klts.engine.batch_planner import BatchPlanner
from klts.engine.pages import PagedPrompt, PrefillChunk, TokenIds
from klts.engine.prefill_runner import PrefillRunner
from klts.engine.prefix_cache import MAX_LOOKAHEAD_PROMPTS, PrefixCache
from klts.models.base import Model

Futures = dict[TokenIds, tuple[Future[np.ndarray], int]]  # with the prompt's row


def score_first_tokens(
    model: Model, params: PyTree, planner: BatchPlanner, prompts: set[TokenIds], token_ids: Int[np.ndarray, " n"]
) -> dict[TokenIds, Float[np.ndarray, " n"]]:
    submit = _submit_batches if model.is_encoder_decoder else _submit_with_shared_prefixes
    with contextlib.closing(PrefillRunner(model, params)) as runner:
        futures = submit(runner, planner, prompts, token_ids)
        return {prompt: future.result()[row] for prompt, (future, row) in futures.items()}


def _submit_batches(runner: PrefillRunner, planner: BatchPlanner, prompts: set[TokenIds], ids: np.ndarray) -> Futures:
    """An encoder can share no prefix, so nothing is copied into pages."""
    chunks = [PrefillChunk(prompt) for prompt in sorted(prompts, key=lambda prompt: (-len(prompt), prompt))]
    futures: Futures = {}
    while chunks:
        future = runner.score_batch(batch := planner.plan_prefill_batch(chunks), ids)
        futures |= {chunk.token_ids: (future, row) for row, chunk in enumerate(batch.chunks)}
        chunks = [chunk for chunk in chunks if chunk.token_ids not in futures]
    return futures


def _submit_with_shared_prefixes(
    runner: PrefillRunner, planner: BatchPlanner, prompts: set[TokenIds], ids: np.ndarray
) -> Futures:
    cache, ordered, futures = PrefixCache(planner), sorted(prompts), {}
    paged = [PagedPrompt.create(prompt[:-1], is_causal=True) for prompt in ordered]
    for index, prompt in enumerate(ordered):
        upcoming = paged[index + 1 : index + 1 + MAX_LOOKAHEAD_PROMPTS]
        for batch in cache.plan_prefills([paged[index]], upcoming):
            runner.submit(batch)
        futures[prompt] = runner.score_cached_prompt(paged[index], prompt[-1], ids), 0
        runner.release(cache.release_pages(upcoming))
    return futures
