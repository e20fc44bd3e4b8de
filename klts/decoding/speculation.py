"""Drafts tokens by n-gram lookup in the prompt and in the responses so far."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from klts.decoding.loop import EMPTY_TOKEN_ID, Draft, LoopState

START_MARKER_ID = -2  # precedes each response in a corpus, so that a response's first tokens can be drafted
_MAX_NGRAM_SIZE = 8
# The odds that lookup predicts a token grow with the square of the match's length, and are even at this length.
# It errs low, for summaries, whose short matches are mostly chance.
_EVEN_ODDS_MATCH_LENGTH = 3.5
_NEGLIGIBLE_COST_RATIO = 1.15  # a step that is no slower than this always reads its draft


def propose_draft(corpus: Int[Array, "slots s"], length: int, cost_ratio: float, state: LoopState) -> Draft:
    """A draft is worthwhile if the running rows expect more tokens each than `cost_ratio`.

    Args:
      corpus: as for `look_up_draft`.
      cost_ratio: the time of a step with a draft of `length` tokens, over that of a step with none.
    """
    tokens, match_lengths = look_up_draft(corpus, state.sequences, state.index, length)
    if cost_ratio <= _NEGLIGIBLE_COST_RATIO:
        return Draft(tokens, True)
    hit_rates = match_lengths**2 / (match_lengths**2 + _EVEN_ODDS_MATCH_LENGTH**2)
    expected_counts = sum(hit_rates**position for position in range(length + 1))
    return Draft(tokens, jnp.mean(expected_counts, where=~state.finished) > cost_ratio)


def look_up_draft(
    corpus: Int[Array, "slots s"], responses: Int[Array, "rows length"], lengths: Int[Array, " rows"], count: int
) -> tuple[Int[Array, "rows count"], Int[Array, " rows"]]:
    """Returns, for each response, the `count` tokens after the last longest match of its end, and that match's length.

    Args:
      corpus: each slot's texts, with negative ids between them. The slot's own responses are appended to it.
      responses: a slot's are neighbouring rows, with `EMPTY_TOKEN_ID` from their `lengths` on.
    """
    slot_count, size = len(corpus), _MAX_NGRAM_SIZE
    marked = jnp.pad(responses, ((0, 0), (1, 0)), constant_values=START_MARKER_ID)
    texts = jnp.concatenate([corpus, marked.reshape(slot_count, -1)], axis=1)
    padded = jnp.pad(texts, ((0, 0), (size, count)), constant_values=EMPTY_TOKEN_ID)
    indices = lengths[:, None] - jnp.arange(size)  # in `marked`, from the last token back
    recent = jnp.take_along_axis(marked, indices, axis=1, mode="clip").reshape(slot_count, -1, size)
    is_valid = (indices >= 0).reshape(recent.shape)

    # A position is a candidate if it has a token, and its score is 1 plus the length of the match that ends before it.
    is_match, text_length = (texts >= 0)[:, None], texts.shape[1]
    scores = is_match.astype(jnp.int32)
    for back in range(size):
        previous = padded[:, None, size - 1 - back : size - 1 - back + text_length]
        is_match &= is_valid[..., back, None] & (previous == recent[..., back, None])
        scores += is_match
    best_scores, starts = jnp.divmod((scores * text_length + jnp.arange(text_length)).max(-1), text_length)
    draft = jax.vmap(lambda text, start: text[size + start[:, None] + jnp.arange(count)])(padded, starts)
    return jnp.maximum(draft.reshape(-1, count), 0), jnp.maximum(best_scores.ravel() - 1, 0)
