"""Samplers with the signature of T5X's `decoding.temperature_sample`. Neither needs T5X."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from klts.compat.adapter import Stream, StreamFn, sample_streams
from klts.compat.prefill import complete_prefill
from klts.decoding.guides import Converter, Guide, Logits, find_guide, get_guide_properties, simplify_guide
from klts.decoding.settings import CONSTRAINTS, check_setting
from klts.defaults import DEFAULTS
from klts.errors import KltsError, make_unknown_name_error

TokensToLogits = Callable[..., tuple[Logits, PyTree]]
PerPrompt = float | Float[Array, " batch"]


def temperature_sample(
    inputs: Int[Array, "batch length"],
    cache: PyTree,
    tokens_to_logits: TokensToLogits,
    eos_id: int | Sequence[int],
    decode_rng: Array | None = None,
    num_decodes: int = 1,
    temperature: PerPrompt = 1.0,
    topk: int = 1,
    topp: PerPrompt = 0.0,
    cache_offset: int = 0,
    initial_index: Int[Array, " batch"] | None = None,
    max_decode_steps: int | Array | None = None,
    max_decode_steps_hard_limit: int | None = None,
    rescale_log_probs: bool = True,
    state_callback_fn: Callable | None = None,
    logit_callback_fn: Callable | None = None,
) -> tuple[Int[Array, "batch decodes length"], Float[Array, "batch decodes"]]:
    """Plain temperature sampling, which gives T5X's tokens and scores for the same key.

    Args:
      inputs: a start token, then tokens to force. 0 leaves a position to the sampler.
      cache: the model's cache for `batch` rows. It is repeated for each decode: a, a, b, b.
      tokens_to_logits: maps a `DecodingState` to the next token's logits and the new cache.
      eos_id: one token or several, which end a sequence when they are sampled, but not when they are forced.
      decode_rng: a legacy or typed key; `PRNGKey(0)` if None.
      num_decodes: samples per prompt.
      temperature: 0 is greedy.
      topk: keeps the k best tokens; 0 is off.
      topp: then keeps the fewest tokens that hold this much probability; 0 is off.
      cache_offset: the batch axis of the cache's leaves; 1 under scanned layers.
      initial_index: the index in `inputs` of the first token that is not in `cache`. That is at most the prompt's
        last token, whose logits start the sampling. None is 0, and reads token 0 in place of the start token.
      max_decode_steps: as in T5X, an output holds at most this many tokens more than `inputs` has non-zero ones.
        So this many are sampled after a start token of 0, and one more after any other.
      max_decode_steps_hard_limit: caps `max_decode_steps`, which may be traced.
      rescale_log_probs: scores under the cooled and filtered distribution if true, else under the model's.
      state_callback_fn: edits the `SamplingLoopState` before each step and after the last.
      logit_callback_fn: maps `(logits, state)` to the logits to use.

    Returns:
      The sequences without their start token, and their log probabilities, best last. A sample that met
      NaN logits stops there and scores -inf.
    """
    return kl_guided_sample(
        inputs,
        cache,
        tokens_to_logits,
        eos_id,
        decode_rng,
        num_decodes,
        temperature,
        topk,
        topp,
        cache_offset,
        initial_index,
        max_decode_steps,
        max_decode_steps_hard_limit,
        rescale_log_probs,
        state_callback_fn,
        logit_callback_fn,
        guide="baseline",
    )


def kl_guided_sample(
    inputs: Int[Array, "batch length"],
    cache: PyTree,
    tokens_to_logits: TokensToLogits,
    eos_id: int | Sequence[int],
    decode_rng: Array | None = None,
    num_decodes: int = 1,
    temperature: PerPrompt = 1.0,
    topk: int = DEFAULTS["top_k"],
    topp: PerPrompt = DEFAULTS["top_p"],
    cache_offset: int = 0,
    initial_index: Int[Array, " batch"] | None = None,
    max_decode_steps: int | Array | None = None,
    max_decode_steps_hard_limit: int | None = None,
    rescale_log_probs: bool = True,
    state_callback_fn: Callable | None = None,
    logit_callback_fn: Callable | None = None,
    *,
    sigma: PerPrompt = 1.0,
    contexts: tuple[PyTree, PyTree] | None = None,
    cache_without_source: PyTree = None,
    inputs_without_source: Int[Array, "batch any"] | None = None,
    initial_index_without_source: Int[Array, " batch"] | None = None,
    encoder_inputs: tuple[Int[Array, "batch any"], Int[Array, "batch other"]] | None = None,
    guide: str | Guide = DEFAULTS["guide"],
    converter: Converter | None = None,
    return_trace: bool = False,
    **guide_settings: PerPrompt,
) -> Any:
    """`temperature_sample`, with each step's temperature lowered by the KL divergence between two streams.

    `tokens_to_logits` is written for one stream and mapped over both with `jax.vmap`, so what it closes
    over is read once a step. The streams differ by `contexts`, by their caches, or by both. The logit
    callback edits each stream; the state callback sees the one with the source.

    Args:
      sigma: the divergence, in nats, that halves the temperature. At `inf` no second stream is needed.
      contexts: `(with_source, without_source)`, two pytrees of equal shapes, such as masks over one memory.
        If given, the call is `tokens_to_logits(state, context)`. They are not repeated for each decode.
      cache_without_source: the second stream's cache, shaped like `cache`, which is the default.
      inputs_without_source: the second stream's prompt, if it is not `inputs`. Each stream reads the rest of its own
        prompt first. But if both caches are prefilled, and this prompt ends at its initial index, the rest of `inputs`
        is a forced start of the response, which both streams read.
      initial_index_without_source: the `initial_index` of that prompt.
      encoder_inputs: `(with_source, without_source)`, the tokens that an encoder has read. A guide of your own
        needs them, or `inputs_without_source`, to read `marks.in_source`.
      guide: a name from `klts.decoding.guides.GUIDES`, or a guide of your own.
      converter: replaces the formula that turns `(kl, temperature, sigma)` into a temperature.
      return_trace: adds a third result, with `kl`, `temperature`, `rank` and `log_prob` for each token.
      **guide_settings: `min_p`, `alpha`, `alpha_floor`, `theta` or `min_new_tokens`.
    """
    settings = convert_t5x_settings({"temperature": temperature, "sigma": sigma, "topk": topk, "topp": topp})
    others = [name for name in CONSTRAINTS if name not in settings]
    for name in guide_settings:
        if name not in others:
            raise make_unknown_name_error("setting", name, [*others, "topk", "topp"])
    for name, pair in [("contexts", contexts), ("encoder_inputs", encoder_inputs)]:
        if pair is not None and (not isinstance(pair, tuple | list) or len(pair) != 2):
            raise KltsError(f"{name} must be a pair: (with the source, without it)")
    both, read = contexts or (None, None), encoder_inputs or (None, None)

    check_setting("sigma", sigma)
    guide = simplify_guide(find_guide(guide, converter), sigma)
    streams = [Stream(inputs, cache, initial_index, both[0], read[0])]
    step: StreamFn = (lambda state, _: tokens_to_logits(state)) if contexts is None else tokens_to_logits
    if get_guide_properties(guide).stream_count == 2:
        if contexts is None and cache_without_source is None:
            raise KltsError("guidance needs a second stream: pass contexts or cache_without_source")
        second = streams[0]._replace(context=both[1], prompt=read[1])
        if cache_without_source is not None:
            second = second._replace(cache=cache_without_source)
        if (inputs_without_source is None) != (initial_index_without_source is None):
            raise KltsError("inputs_without_source and initial_index_without_source go together")
        if inputs_without_source is not None:
            second = second._replace(inputs=inputs_without_source, initial_index=initial_index_without_source)
        has_own_prompt = inputs_without_source is not None
        streams, step = complete_prefill([streams[0], second], step, has_own_prompt, num_decodes, cache_offset)

    decodes = sample_streams(
        streams,
        step,
        guide,
        settings | guide_settings,
        eos_id=eos_id,
        decode_rng=decode_rng,
        num_decodes=num_decodes,
        cache_offset=cache_offset,
        max_decode_steps=max_decode_steps,
        max_decode_steps_hard_limit=max_decode_steps_hard_limit,
        rescale_log_probs=rescale_log_probs,
        state_callback_fn=state_callback_fn,
        logit_callback_fn=logit_callback_fn,
    )
    return decodes[:3] if return_trace else decodes[:2]


def convert_t5x_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Renames `topk` and `topp`. T5X turns top-p off with 0, and klts with 1."""
    renamed = {{"topk": "top_k", "topp": "top_p"}.get(name, name): value for name, value in arguments.items()}
    if "topp" in arguments:
        check_setting("top_p", topp := arguments["topp"])
        topp = topp if isinstance(topp, jax.core.Tracer) else np.asarray(topp)
        renamed["top_p"] = topp + (topp == 0)
    return renamed
