"""Stream handling, without T5X: the mixins on a small module that keeps its cache by T5X's conventions."""

import json
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

seqio = pytest.importorskip("seqio", reason="seqio is not installed")

from klts import KltsError  # noqa: E402
from klts.t5x.guidance import Guidance  # noqa: E402
from klts.t5x.prediction import GuidedDecoderOnly, GuidedEncoderDecoder  # noqa: E402

VOCAB, WIDTH, LAYERS, STEPS = 11, 6, 2, 4
LONG = np.array([[5, 6, 7, 8, 9, 1], [3, 4, 1, 0, 0, 0]])
SHORT = np.array([[5, 9, 1], [1, 0, 0]])


class Toy(nn.Module):
    """Averages the tokens so far by distance, and attends to a memory. It keeps one cache for all layers."""

    scan_layers: bool = False
    positional: bool = False  # cross-attention prefers early positions

    def setup(self):
        self.embed = nn.Embed(VOCAB, WIDTH, embedding_init=nn.initializers.normal(1.0))

    def encode(self, tokens, enable_dropout):
        return jnp.cumsum(self.embed(tokens), 1) / 2

    def decode(self, memory, memory_tokens, tokens, cache=None):
        """The logits after each token and a cache; given a cache, after one more token."""
        x, layers = self.embed(tokens), (LAYERS,) * self.scan_layers
        if cache is None:
            steps = jnp.arange(tokens.shape[1])
            bias = jnp.where(steps[:, None] >= steps, 0.7 ** (steps[:, None] - steps), 0)[None]
            mixed, cache = (
                bias @ x,
                {"cached_value": jnp.broadcast_to(x, layers + x.shape), "cached_bias": bias},
            )
        else:
            index = cache["cache_index"][0] if self.scan_layers else cache["cache_index"]
            index = jnp.broadcast_to(index, len(x))
            stored = cache["cached_value"] + jax.nn.one_hot(index, cache["cached_bias"].shape[1])[..., None] * x
            mixed = cache["cached_bias"][0, index, None] @ (stored[-1] if self.scan_layers else stored)
            cache = {**cache, "cached_value": stored, "cache_index": cache["cache_index"] + 1}
        if memory is not None:
            scores = (
                jnp.einsum("btw,bsw->bts", mixed, memory) / 4 - self.positional * jnp.arange(memory.shape[1]) ** 2 / 9
            )
            mixed += jax.nn.softmax(jnp.where(memory_tokens[:, None] > 0, scores, -1e9)) @ memory
        return self.embed.attend(jnp.sin(mixed)), cache


class PrefillingToy(Toy):
    def decode(self, memory, memory_tokens, tokens, cache=None, prefill=False):
        return super().decode(memory, memory_tokens, tokens, cache)


class Host:
    """The members of a model class that the mixins rely on."""

    FEATURE_CONVERTER_CLS = seqio.EncDecFeatureConverter
    output_vocabulary = seqio.PassThroughVocabulary(VOCAB, eos_id=1)
    _default_decoder_params = types.SimpleNamespace(num_decodes=1, return_all_decodes=False)

    def __init__(self, module):
        self.module, self.prefilled_lengths = module, []

    def run(self, params, *args):
        return self.module.apply({"params": params}, *args, method="decode")

    def _compute_kv_cache(self, params, inputs=None, in_prompt=None, **encoder_decoder):
        layers = (LAYERS,) * self.module.scan_layers
        if encoder_decoder.get("prefill_decoder_prompt"):
            inputs = encoder_decoder["decoder_input_tokens"]
            in_prompt = (inputs != 0).at[:, 0].set(True)
        if inputs is None:
            cache = self.run(params, None, None, encoder_decoder["decoder_input_tokens"])[1]
            return {
                **cache,
                "cached_value": 0 * cache["cached_value"],
                "cache_index": jnp.zeros(layers, int),
            }, None
        self.prefilled_lengths.append(inputs.shape[1])
        cache, start = self.run(params, None, None, inputs)[1], in_prompt.sum(-1) - 1
        stored = cache["cached_value"] * (jnp.arange(inputs.shape[1]) < start[:, None])[..., None]
        return {
            **cache,
            "cached_value": stored,
            "cache_index": jnp.broadcast_to(start, layers + start.shape),
        }, start

    def _compute_logits_from_slice(self, state, params, max_decode_length, encoded_inputs=None, raw_inputs=None):
        logits, cache = self.run(params, encoded_inputs, raw_inputs, state.cur_token, state.cache)
        return logits[:, 0], cache


class EncoderDecoder(GuidedEncoderDecoder, Host):
    pass


class DecoderOnly(GuidedDecoderOnly, Host):
    pass


PARAMS = {"embed": {"embedding": np.random.default_rng(0).normal(size=(VOCAB, WIDTH)).astype(np.float32)}}
BATCH = {
    "encoder_input_tokens": LONG,
    "input_tokens_without_source": SHORT,
    "decoder_input_tokens": np.zeros((2, STEPS), int),
}
SEVERAL = Guidance(sigma=0.5, num_decodes=3, return_all_decodes=True, min_new_tokens=STEPS, max_new_tokens=STEPS)


def predict(model, batch=BATCH, params=PARAMS, **kwargs):
    return jax.device_get(jax.jit(lambda p, b: model.predict_batch_with_aux(p, b, **kwargs))(params, batch))


def assert_kl_of_separate_passes(tokens, aux, compute_next_logits):
    compute_next_logits = jax.jit(compute_next_logits)
    for row, sample in np.ndindex(tokens.shape[:2]):
        prompts = [ids[row][ids[row] > 0] for ids in (LONG, SHORT)]
        log_p, log_q = (
            jax.nn.log_softmax(compute_next_logits(ids, tokens[row, sample, : STEPS - 1])) for ids in prompts
        )
        kl = (np.exp(log_p) * (log_p - log_q)).sum(-1)
        np.testing.assert_allclose(aux["kl"][row, sample, :STEPS], kl, atol=1e-5)
        np.testing.assert_allclose(aux["temperature"][row, sample, :STEPS], 0.5 ** (kl / 0.5), atol=1e-5)
    assert aux["kl"].max() > 0.1


def test_a_guide_sees_the_tokens_of_the_source():
    def allow_source_tokens(seen, settings):
        return jnp.where(seen.marks.in_source, 0.0, -1e4), settings.temperature

    guidance = Guidance(guide=allow_source_tokens, num_decodes=8, return_all_decodes=True, max_new_tokens=STEPS)
    tokens, _ = predict(EncoderDecoder(Toy(), guidance=guidance))
    assert [set(row.ravel().tolist()) for row in tokens] == [{6, 7, 8}, {3, 4}]


@pytest.mark.parametrize(("module", "share_memory"), [(Toy(scan_layers=True), True), (Toy(positional=True), None)])
def test_encoder_decoder_streams(module, share_memory):
    model = EncoderDecoder(module, guidance=SEVERAL, share_memory=share_memory)

    def compute_next_logits(prompt, drawn):
        memory = module.apply({"params": PARAMS}, prompt[None], False, method="encode")
        return model.run(PARAMS, memory, prompt[None], jnp.pad(drawn, (1, 0))[None])[0][0]

    assert_kl_of_separate_passes(*predict(model), compute_next_logits)


def test_a_prefilled_prefix_gives_what_a_forced_one_gives():
    batch = {**BATCH, "decoder_input_tokens": np.array([[0, 7, 3, 1], [0, 4, 1, 0]])}
    greedy = Guidance(temperature=0, num_decodes=2)
    models = [EncoderDecoder(module, guidance=greedy) for module in (Toy(), PrefillingToy())]
    forced, prefilled = (predict(model, batch, prompt_with_targets=True) for model in models)
    assert [model.prefilled_lengths for model in models] == [[], [STEPS, STEPS]]
    assert prefilled[0][:, 0].tolist() == [7, 4] and prefilled[1]["kl"][0, 2] > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), prefilled, forced)


@pytest.mark.parametrize("scanned", [False, True])
def test_decoder_only_streams(scanned):
    model = DecoderOnly(Toy(scan_layers=scanned), guidance=SEVERAL)
    inputs = np.pad(LONG, ((0, 0), (1, STEPS - 1)))
    in_prompt = (np.arange(10) <= (LONG > 0).sum(-1)[:, None]).astype(int)
    batch = {
        **BATCH,
        "decoder_input_tokens": inputs + 2 * (1 - in_prompt),
        "decoder_causal_attention": in_prompt,
    }

    def compute_next_logits(prompt, drawn):
        return model.run(PARAMS, None, None, jnp.pad(jnp.concatenate([prompt, drawn]), (1, 0))[None])[0][0, -STEPS:]

    tokens, aux = predict(model, batch)
    assert model.prefilled_lengths == [10, 4]
    assert not tokens[..., STEPS:].any()
    assert_kl_of_separate_passes(tokens, aux, compute_next_logits)


def test_each_example_takes_its_templates_sigma_and_the_seed_counts():
    batch = {**BATCH, "default_sigma": np.array([0.2, 3.0], np.float32)}
    (first, aux), (second, _) = (predict(EncoderDecoder(Toy(), guidance=Guidance(seed=seed)), batch) for seed in (0, 1))
    np.testing.assert_allclose(aux["temperature"][:, 0], 0.5 ** (aux["kl"][:, 0] / [0.2, 3.0]), rtol=1e-4)
    assert first.shape == aux["rank"].shape == (2, STEPS)
    assert (first != second).any()


def test_output_of_a_broken_model_is_strict_json():
    _, aux = predict(EncoderDecoder(Toy()), params=jax.tree.map(lambda x: x * np.nan, PARAMS))
    assert json.loads(json.dumps(jax.tree.map(np.ndarray.tolist, aux), allow_nan=False))["failed"] == [
        True,
        True,
    ]


def test_only_guidance_needs_the_source_free_input():
    batch = {name: value for name, value in BATCH.items() if name != "input_tokens_without_source"}
    _, aux = predict(EncoderDecoder(Toy(), guidance=Guidance(sigma="inf")), batch, decoder_params={"topk": 1})
    assert not aux["kl"].any() and not aux["rank"].any()
    with pytest.raises(KltsError, match="no input_tokens_without_source"):
        predict(EncoderDecoder(Toy()), batch)


@pytest.mark.parametrize("setting", [{"guide": "kl_guded"}, {"sigma": 0}, {"num_decodes": 0}, {"seed": -1}])
def test_bad_macros_are_refused_by_name(setting):
    with pytest.raises(KltsError, match=next(iter(setting))):
        Guidance(**setting)
