"""Records what T5X's own sampler returns for a set of cases, for the tests that run without T5X.

python scripts/record_t5x.py > tests/compat/t5x_recorded.json
"""

import json
from collections.abc import Callable
from typing import Any

import flax.core
import jax
import jax.numpy as jnp
import numpy as np

EOS = 1
PREFIXES = np.array([[0, 5, 1, 4, 0, 0, 0, 0], [0, 3, 0, 0, 0, 0, 0, 0], [0] * 8], np.int32)
STARTS = np.array([3, 1, 0], np.int32)


def end_after_a_three(state: Any) -> Any:
    """Writes an end token, and edits the score and the cache."""
    rows = jnp.arange(len(state.sequences))
    written = state.sequences.at[rows, state.cur_index + 1].set(EOS)
    sequences = jnp.where((state.cur_token == 3) & ~state.ended, written, state.sequences)
    cache = {**state.cache, "sum": state.cache["sum"] + state.step}
    return state.replace(sequences=sequences, log_prob=state.log_prob - 0.25, cache=cache)


def stop_unlikely_rows(state: Any) -> Any:
    return state.replace(ended=state.ended | (state.log_prob < -3)[:, None], rng=jax.random.fold_in(state.rng, 9))


def ban_a_repeat(logits: jax.Array, state: Any) -> jax.Array:
    return logits - 50 * jax.nn.one_hot(state.cur_token[:, 0], logits.shape[-1]) * (state.step > 0)


CASES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0, "rescale_log_probs": False},
    "top_k": {"topk": 4, "temperature": 1.3, "num_decodes": 3},
    "top_p_typed_key": {"topp": 0.8, "temperature": 0.7, "num_decodes": 2, "key": jax.random.key},
    "large_vocabulary": {"topp": 0.95, "num_decodes": 4, "vocab": 3000},
    "prefilled_scanned": {"initial_index": STARTS, "num_decodes": 2, "cache_offset": 1},
    "step_limits_frozen": {"max_decode_steps": 30, "max_decode_steps_hard_limit": 3, "freeze": True},
    "raw_scores": {"topk": 3, "temperature": 2.0, "rescale_log_probs": False, "num_decodes": 2},
    "callback_writes_end": {"state_callback_fn": end_after_a_three, "num_decodes": 4},
    "callback_stops_rows": {"state_callback_fn": stop_unlikely_rows, "initial_index": STARTS},
    "logit_callback": {"logit_callback_fn": ban_a_repeat, "num_decodes": 2},
}


def run_case(sample: Callable, name: str) -> tuple[jax.Array, jax.Array]:
    """Samples from logits that depend on every field of the decoding state."""
    options = {"topk": 0, **CASES[name]}
    vocab, key = options.pop("vocab", 9), options.pop("key", jax.random.PRNGKey)(11)
    offset, freeze = options.get("cache_offset", 0), options.pop("freeze", False)
    layers = (2,) * offset
    index = options.get("initial_index", np.int32(0))
    cache = {
        "sum": np.broadcast_to(np.arange(3, dtype=np.float32), (*layers, 3)),
        "cache_index": np.broadcast_to(index, layers + index.shape),
        "cached_bias": np.full((1, 2), 0.5, np.float32),
    }

    def tokens_to_logits(state: Any) -> tuple[jax.Array, Any]:
        total, position = state.cache["sum"] + state.cur_token[:, 0], state.cache["cache_index"]
        seen = (total + position + state.cache["cached_bias"].sum()).reshape(-1, len(state.cur_index))[-1]
        seen += 3 * state.cur_index + (state.sequences * jnp.arange(8)).sum(-1)
        logits = 2 * jnp.sin(0.37 * (seen[:, None] % 23 + 1) * (jnp.arange(vocab) + 1.0))
        return logits, {**state.cache, "sum": total, "cache_index": position + 1}

    cache = flax.core.freeze(cache) if freeze else cache
    return jax.jit(lambda key: sample(PREFIXES, cache, tokens_to_logits, EOS, key, **options))(key)


def main() -> None:
    from t5x import decoding

    lines = []
    for name in CASES:
        tokens, scores = run_case(decoding.temperature_sample, name)
        figures = {"tokens": tokens.tolist(), "scores": np.asarray(scores, float).round(6).tolist()}
        lines.append(f'"{name}": {json.dumps(figures)}')
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
