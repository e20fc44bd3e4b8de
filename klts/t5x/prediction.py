"""Guided prediction, as mixins for T5X's two model classes. They use the base's cache and step methods."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from klts.compat import streams as stream_utils
from klts.compat.adapter import Decodes, Stream, StreamFn, sample_streams
from klts.compat.sampling import convert_t5x_settings
from klts.decoding.guides import Logits, find_guide, get_guide_properties, simplify_guide
from klts.decoding.settings import CONSTRAINTS, check_setting
from klts.errors import KltsError
from klts.t5x.converters import GuidedFeatureConverter
from klts.t5x.fast_paths import add_cross_attention_kv, enable_fast_paths, encode_in_batches, is_example_network
from klts.t5x.features import SIGMA, TOKENS_WITHOUT_SOURCE
from klts.t5x.guidance import DEFAULT_SIGMA, Guidance

Features = Mapping[str, Array]
Prediction = tuple[Int[Array, "batch ... length"], dict[str, Array]]


class Guided:
    """What both architectures share.

    Args:
      guidance: how to decode. Every other argument but `share_memory` goes to the T5X class.
      share_memory: whether an encoder-decoder's streams attend to their concatenated encoder outputs. That is
        exact unless cross-attention depends on encoder positions. None shares for T5X's example networks.
    """

    module: Any
    output_vocabulary: Any
    FEATURE_CONVERTER_CLS: Any
    _compute_kv_cache: Any
    _compute_logits_from_slice: Any

    def __init__(
        self, *args: Any, guidance: Guidance | None = None, share_memory: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.set_guidance(guidance, share_memory)

    def set_guidance(self, guidance: Guidance | None, share_memory: bool | None, measure: bool = False) -> None:
        """Completes a model that the T5X class has set up."""
        self.guidance = guidance or Guidance()
        self._share_memory = is_example_network(self.module) if share_memory is None else share_memory
        converter = self.FEATURE_CONVERTER_CLS
        if not isinstance(converter(pack=False), GuidedFeatureConverter):
            require_source = measure and get_guide_properties(self.guidance.resolve_guide()).stream_count == 2
            self.FEATURE_CONVERTER_CLS = functools.partial(
                GuidedFeatureConverter, converter, eos_id=self._eos_id, measure=measure, require_source=require_source
            )

    @property
    def _eos_id(self) -> int:
        return self.output_vocabulary.eos_id or 1

    @property
    def _cache_offset(self) -> int:
        return 1 if getattr(self.module, "scan_layers", False) else 0

    def _build_sampling_arguments(
        self, batch: Features, rng: Array | None, decoder_params: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """The arguments of `sample_streams`. `decoder_params` override the guidance, and may be traced."""
        overrides = convert_t5x_settings(decoder_params or {})
        if rng is not None and overrides.get("decode_rng") is not None:
            raise KltsError("pass a key as rng or as decoder_params['decode_rng'], not as both")
        settings = {"sigma": batch.get(SIGMA, DEFAULT_SIGMA), **self.guidance.get_loop_settings()}
        settings |= {name: overrides.pop(name) for name in CONSTRAINTS if name in overrides}
        guide = find_guide(overrides.pop("guide", self.guidance.guide), overrides.pop("converter", None))
        check_setting("sigma", settings["sigma"])
        guide = simplify_guide(guide, settings["sigma"])
        if get_guide_properties(guide).stream_count == 2 and TOKENS_WITHOUT_SOURCE not in batch:
            raise KltsError(f"the batch has no {TOKENS_WITHOUT_SOURCE}; use the model's FEATURE_CONVERTER_CLS")
        overrides["decode_rng"] = self.guidance.derive_key(overrides.get("decode_rng") if rng is None else rng)
        steps = self.guidance.max_new_tokens
        defaults = {
            "eos_id": self._eos_id,
            "cache_offset": self._cache_offset,
            "max_decode_steps": steps and min(steps, batch["decoder_input_tokens"].shape[1]),
        }
        return {"guide": guide, "settings": settings, **defaults, **overrides}


class GuidedEncoderDecoder(Guided):
    """Guided prediction for `EncoderDecoderModel`."""

    _default_decoder_params: Any

    def predict_batch_with_aux(
        self,
        params: PyTree,
        batch: Features,
        rng: Array | None = None,
        decoder_params: Mapping[str, Any] | None = None,
        return_all_decodes: bool | None = None,
        num_decodes: int | None = None,
        prompt_with_targets: bool = False,
    ) -> Prediction:
        """As in T5X, with each token's `kl`, `temperature`, `rank` and `log_prob` beside `scores`."""
        guidance, base_params = self.guidance, self._default_decoder_params
        count = _get_first_not_none(num_decodes, guidance.num_decodes, base_params.num_decodes)
        return_all = _get_first_not_none(
            return_all_decodes, guidance.return_all_decodes, base_params.return_all_decodes
        )
        arguments = self._build_sampling_arguments(batch, rng, decoder_params)

        inputs = [jnp.asarray(batch["encoder_input_tokens"])]
        if get_guide_properties(arguments["guide"]).stream_count == 2:
            # With no token at all to attend to, a stream would attend to everything.
            short = jnp.asarray(batch[TOKENS_WITHOUT_SOURCE])
            is_empty = ~short.any(-1, keepdims=True) & (jnp.arange(short.shape[-1]) == 0)
            inputs.append(jnp.where(is_empty, self._eos_id, short))
        prompt = jnp.asarray(batch["decoder_input_tokens"])
        prompt = prompt * (prompt != self._eos_id) if prompt_with_targets else jnp.zeros_like(prompt)

        with enable_fast_paths():
            streams, step = self._build_streams(params, inputs, prompt, count)
            decodes = sample_streams(streams, step, num_decodes=count, **arguments)
        return _build_prediction(decodes, return_all)

    def _build_streams(
        self, params: PyTree, inputs: list[Array], prompt: Int[Array, "batch length"], num_decodes: int
    ) -> tuple[list[Stream], StreamFn]:
        is_example = is_example_network(self.module)
        encode = functools.partial(
            self.module.apply, {"params": params}, enable_dropout=False, method=self.module.encode
        )
        encoder_outputs = [encode_in_batches(encode, tokens) if is_example else encode(tokens) for tokens in inputs]
        is_plain = getattr(encoder_outputs[0], "shape", ())[:-1] == inputs[0].shape and inputs[0].ndim == 2
        if self._share_memory and is_plain:
            shared, masks = stream_utils.concatenate_encodings(encoder_outputs, inputs)
            contexts = [(None, mask) for mask in masks]
        else:
            shared, contexts = None, stream_utils.pad_to_common_shape(list(zip(encoder_outputs, inputs, strict=True)))

        prefill = "prefill" in inspect.signature(self.module.decode).parameters
        streams: list[Stream] = []
        for (stream_outputs, tokens), input_tokens in zip(contexts, inputs, strict=True):
            if prefill or not streams:  # an empty cache serves both streams
                cache, index = self._compute_kv_cache(
                    params,
                    encoded_inputs=shared if stream_outputs is None else stream_outputs,
                    encoder_input_tokens=tokens,
                    decoder_input_tokens=prompt,
                    prefill_decoder_prompt=prefill,
                )
            streams.append(Stream(prompt, cache, index, (stream_outputs, tokens), input_tokens))

        uses_fast_paths = is_example and shared is not None
        if is_example and shared is not None:
            params = add_cross_attention_kv(self.module, params, shared)

        def step(state: Any, context: PyTree) -> tuple[Logits, PyTree]:
            stream_outputs, tokens = context
            call = functools.partial(
                self._compute_logits_from_slice,
                params=params,
                encoded_inputs=shared if stream_outputs is None else stream_outputs,
                raw_inputs=jnp.repeat(tokens, num_decodes, 0) if uses_fast_paths else tokens,
                max_decode_length=prompt.shape[1],
            )
            if uses_fast_paths:
                return call(state)
            return stream_utils.vmap_over_samples(call, state, num_decodes, self._cache_offset)

        return streams, step


class GuidedDecoderOnly(Guided):
    """Guided prediction for `DecoderOnlyModel`."""

    def predict_batch_with_aux(
        self,
        params: PyTree,
        batch: Features,
        rng: Array | None = None,
        *,
        return_all_decodes: bool | None = None,
        num_decodes: int | None = None,
        decoder_params: Mapping[str, Any] | None = None,
    ) -> Prediction:
        """As in T5X, with each token's `kl`, `temperature`, `rank` and `log_prob` beside `scores`."""
        if "decoder_causal_attention" not in batch:
            raise KltsError("to generate, the task's feature lengths need both 'inputs' and 'targets'")
        count = _get_first_not_none(num_decodes, self.guidance.num_decodes, 1)
        return_all = _get_first_not_none(return_all_decodes, self.guidance.return_all_decodes, False)
        arguments = self._build_sampling_arguments(batch, rng, decoder_params)
        in_prompt = jnp.asarray(batch["decoder_causal_attention"])
        prompt = batch["decoder_input_tokens"] * in_prompt
        length = prompt.shape[1]
        if self.guidance.max_new_tokens and "max_decode_steps" not in (decoder_params or {}):
            arguments["max_decode_steps"] -= prompt[:, 0] != 0  # T5X's count adds a step for a non-zero start token

        def step(state: Any, _: None) -> tuple[Logits, PyTree]:
            return self._compute_logits_from_slice(state, params=params, max_decode_length=length)

        with enable_fast_paths():
            cache, start = self._compute_kv_cache(params, prompt, in_prompt)
            streams = [Stream(prompt, cache, start)]
            if get_guide_properties(arguments["guide"]).stream_count == 2:
                short = jnp.concatenate([prompt[:, :1], batch[TOKENS_WITHOUT_SOURCE]], 1)[:, :length]
                in_short = ((short != 0) | (jnp.arange(short.shape[1]) == 0)).astype(in_prompt.dtype)
                short_cache, short_start = self._compute_kv_cache(params, short, in_short)
                streams.append(Stream(short, stream_utils.grow_cache(short_cache, cache), short_start))
                # Should that prompt be the longer one, its cache is the first to fill.
                steps = _get_first_not_none(arguments["max_decode_steps"], length)
                arguments["max_decode_steps"] = jnp.minimum(steps, length - short_start)
            decodes = sample_streams(streams, step, num_decodes=count, **arguments)

        def drop_prompt(values: Array) -> Array:
            positions = jnp.arange(length) + start[:, None, None]
            return jnp.take_along_axis(values, positions, axis=-1, mode="fill", fill_value=0)

        tokens, stats = jax.tree.map(drop_prompt, (decodes.tokens, decodes.stats))
        return _build_prediction(decodes._replace(tokens=tokens, stats=stats), return_all)


def _get_first_not_none(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _build_prediction(decodes: Decodes, return_all: bool) -> Prediction:
    stats = decodes.stats
    aux = {
        "scores": decodes.scores,
        "kl": stats.kl,
        "temperature": stats.temperature,
        "log_prob": stats.log_prob,
    }
    # T5X would write Infinity, which is not JSON. The largest float stands for it.
    aux = jax.tree.map(jnp.nan_to_num, aux) | {"rank": stats.rank, "failed": decodes.failed}
    return jax.tree.map(lambda values: values if return_all else values[:, -1], (decodes.tokens, aux))
