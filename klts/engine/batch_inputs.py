"""Builds the decode loop's small arrays from a batch's sequences, which are the only record of their state."""

from collections.abc import Iterator

import numpy as np

from klts.decoding.constraints import Constraints
from klts.decoding.guides import GUIDES, apply_row_guides
from klts.decoding.loop import EMPTY_TOKEN_ID, LoopState
from klts.decoding.sampling import TokenStats
from klts.decoding.settings import CONSTRAINTS, UNSET_VALUES, Settings
from klts.decoding.speculation import START_MARKER_ID
from klts.engine.pages import PAGE_SIZE
from klts.engine.scheduler import DecodeBatch
from klts.engine.sequence import MAX_EXCLUDED_TOKENS, Sequence, SequenceGroup, Status

_SIBLING_CAPACITY, _MAX_SIBLINGS = 256, 64  # tokens per slot, and the responses that are searched for them


def iter_running_rows(batch: DecodeBatch) -> Iterator[tuple[int, SequenceGroup, Sequence]]:
    for slot, group in enumerate(batch.slots):
        for index, sequence in enumerate(group.sequences if group else ()):
            if group and sequence.status is Status.RUNNING:
                yield slot * batch.shape.samples_per_slot + index, group, sequence


def build_loop_state(batch: DecodeBatch, stream_count: int) -> tuple[LoopState, Settings]:
    row_count, capacity = batch.shape.slot_count * batch.shape.samples_per_slot, batch.shape.decode_capacity
    counts, limits, finished = np.zeros(row_count, np.int32), np.zeros(row_count, np.int32), np.ones(row_count, bool)
    sequences, keys = np.full((row_count, capacity), EMPTY_TOKEN_ID, np.int32), np.zeros((row_count, 2), np.uint32)
    tokens = np.zeros((stream_count, row_count), np.int32)
    stats = np.zeros((len(TokenStats._fields), row_count, capacity), np.float32)
    settings: dict = {name: np.full(row_count, UNSET_VALUES[name], spec.dtype) for name, spec in CONSTRAINTS.items()}
    for row, group, sequence in iter_running_rows(batch):
        count = len(sequence.token_ids)
        counts[row], limits[row], finished[row] = count, sequence.max_new_tokens, False
        tokens[:, row], keys[row] = (
            sequence.token_ids[-1:] or group.first_tokens,
            np.frombuffer(sequence.random_key, "<u4"),
        )
        if count:
            sequences[row, :count], stats[:, row, :count] = sequence.token_ids, sequence.token_stats
        for name, values in settings.items():
            values[row] = getattr(sequence.options if name == "min_new_tokens" else sequence.setting, name)
    if batch.guide is apply_row_guides:
        settings["guide_index"] = np.full(row_count, -1, np.int32)
        for row, _, sequence in iter_running_rows(batch):
            settings["guide_index"][row] = list(GUIDES.values()).index(sequence.setting.resolve_guide())
    token_stats = TokenStats(*stats)
    arrays: dict = {"index": counts, "generated_count": counts, "limit": limits, "sequences": sequences}
    arrays |= {"tokens": tokens, "rng": keys, "finished": finished, "failed": np.zeros(row_count, bool)}
    arrays |= {"step": np.int32(0), "stats": token_stats._replace(rank=token_stats.rank.astype(np.int32))}
    state = LoopState(**arrays, cache=None)
    return state, Settings(**settings)


def build_constraints(batch: DecodeBatch) -> Constraints | None:
    """Returns None outside selection, except for the one batch of all guides, which must not compile twice."""
    rows = {row: sequence for row, _, sequence in iter_running_rows(batch)}
    if batch.guide is not apply_row_guides and not any(sequence.options.select for sequence in rows.values()):
        return None
    row_count, capacity = batch.shape.slot_count * batch.shape.samples_per_slot, batch.shape.decode_capacity
    prefixes, excluded = (np.full((row_count, n), EMPTY_TOKEN_ID, np.int32) for n in (capacity, MAX_EXCLUDED_TOKENS))
    biases = np.zeros(row_count, np.float32)
    for row, sequence in rows.items():
        prefix, tokens = sequence.branch.prefix[:capacity], sequence.branch.excluded_tokens
        prefixes[row, : len(prefix)], excluded[row, : len(tokens)], biases[row] = prefix, tokens, sequence.source_bias
    return Constraints(prefixes, excluded, biases)  # type: ignore[arg-type]


def build_prompt_arrays(batch: DecodeBatch, stream_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the token ids `[slots, s]`, and each stream's prompt distances `[streams, slots, s]`."""
    tokens = np.zeros((batch.shape.slot_count, batch.shape.prompt_capacity), np.int32)
    distances = np.zeros((stream_count, *tokens.shape), np.int32)
    for slot, group in enumerate(batch.slots):
        if group is None:
            continue
        for stream, (token_ids, page_keys, _) in enumerate(group.prompts):
            offsets = np.array([group.page_offsets[key] for key in page_keys], np.int32)
            indices = (offsets[:, None] + np.arange(PAGE_SIZE)).ravel()[: len(token_ids)]
            tokens[slot, indices], distances[stream, slot, indices] = token_ids, np.arange(len(token_ids), 0, -1)
    return tokens, distances


def build_sibling_tokens(batch: DecodeBatch) -> np.ndarray:
    """Returns `[slots, s]` tokens of each prompt's distinct responses, except those that are running in its slot."""
    tokens = np.full((batch.shape.slot_count, _SIBLING_CAPACITY), EMPTY_TOKEN_ID, np.int32)
    for slot, group in enumerate(batch.slots):
        own = [s for s in group.sequences if s.status is Status.RUNNING] if group else []
        others = (s for s in (group.siblings[:_MAX_SIBLINGS] if group else ()) if s.token_ids and s not in own)
        responses = dict.fromkeys((START_MARKER_ID, *sequence.token_ids) for sequence in others)
        kept = [token for response in responses for token in response][:_SIBLING_CAPACITY]
        tokens[slot, : len(kept)] = kept
    return tokens
