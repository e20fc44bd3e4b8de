"""The guided models on T5X's three example networks, against T5X's own forward pass and sampler."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

models = pytest.importorskip("t5x.models", reason="T5X is not installed")

import seqio  # noqa: E402
import tensorflow as tf  # noqa: E402
from t5x import decoding, partitioning, utils  # noqa: E402
from t5x.examples.decoder_only import network as decoder_only  # noqa: E402
from t5x.examples.scalable_t5 import network as scalable_t5  # noqa: E402
from t5x.examples.t5 import network as t5  # noqa: E402

from klts import KltsError  # noqa: E402
from klts.t5x.guidance import Guidance  # noqa: E402
from klts.t5x.models import GuidedDecoderOnlyModel, GuidedEncoderDecoderModel, guided  # noqa: E402

NETWORKS = ["t5", "scalable_t5", "decoder_only"]
VARIANTS = {"unscanned": {"scan_layers": False}, "remat": {"remat_policy": "minimal"}}  # of scalable_t5
VOCABULARY = seqio.PassThroughVocabulary(24, eos_id=1)
SIZES = {"vocab_size": 24, "emb_dim": 16, "num_heads": 2, "head_dim": 6, "mlp_dim": 20, "dropout_rate": 0.0}
MARKED = [[5, 6, -7, -8, 9, 1], [-3, -4, -11, -12, -13, -14, 1], [15, 1], [-20, 17, -21, 18, 1]]
LENGTHS = {"inputs": 8, "inputs_without_source": 4, "targets": 5}
KEY = jax.random.PRNGKey(3)


def get_model_arguments(network):
    if network == "decoder_only":
        return (
            decoder_only.DecoderWrapper(decoder_only.TransformerConfig(**SIZES, num_layers=2)),
            VOCABULARY,
            None,
        )
    family = t5 if network == "t5" else scalable_t5
    config = family.T5Config(**SIZES, **VARIANTS.get(network, {}), num_encoder_layers=2, num_decoder_layers=3)
    return family.Transformer(config), VOCABULARY, VOCABULARY, None


def make_batch(model, inputs, targets=None, lengths=LENGTHS):
    rows = {"inputs": inputs, "targets": targets or [[4, 2, 1]] * len(inputs)}
    ds = tf.data.Dataset.from_tensor_slices({k: tf.ragged.constant(v, tf.int32) for k, v in rows.items()})
    converted = model.FEATURE_CONVERTER_CLS(pack=False)(ds.map(lambda row: row), lengths)
    return next(converted.batch(len(inputs)).as_numpy_iterator())


@functools.cache
def build(network):
    base_class = models.DecoderOnlyModel if network == "decoder_only" else models.EncoderDecoderModel
    sampler = functools.partial(decoding.temperature_sample, topk=0, topp=0.95)
    base_model = base_class(*get_model_arguments(network), decode_fn=sampler)
    batch = make_batch(guided(base_model), MARKED)
    shapes = {name: value.shape for name, value in batch.items()}
    params = jax.jit(lambda: base_model.get_initial_variables(jax.random.PRNGKey(0), shapes))()["params"]
    return base_model, params, batch


def predict(model, params, batch, **kwargs):
    return jax.jit(lambda p, b: model.predict_batch_with_aux(p, b, KEY, **kwargs))(params, batch)


def compute_log_probs(base_model, params, inputs, samples):
    """One teacher-forced pass of the stock model, on batches from seqio's stock converter."""
    inputs = [row for row in inputs for _ in range(samples.shape[1])]
    flat = samples.reshape(len(inputs), -1)
    batch = make_batch(base_model, inputs, flat.tolist(), {"inputs": 8, "targets": flat.shape[1]})
    batch["decoder_target_tokens"] = np.ones_like(batch["decoder_target_tokens"])  # a drawn 0 is no padding
    actual = np.asarray(jax.nn.log_softmax(jax.jit(base_model._compute_logits)(params, batch)))
    starts = [len(row) * isinstance(base_model, models.DecoderOnlyModel) for row in inputs]
    rows = [row[start : start + flat.shape[1]] for row, start in zip(actual, starts, strict=True)]
    return np.reshape(rows, (*samples.shape, -1))


def assert_matches_two_passes(base_model, params, tokens, aux, sigma):
    tokens = np.asarray(tokens)
    log_p = compute_log_probs(base_model, params, [[abs(i) for i in row] for row in MARKED], tokens)
    log_q = compute_log_probs(base_model, params, [[i for i in row if i > 0] for row in MARKED], tokens)
    drawn = (np.cumsum(tokens == 1, -1) <= (tokens == 1)) & (np.arange(tokens.shape[-1]) < 5)
    kl = (np.exp(log_p) * (log_p - log_q)).sum(-1)
    chosen = np.take_along_axis(log_p, tokens[..., None], -1)
    assert kl[drawn].max() > 0.05
    np.testing.assert_allclose(aux["kl"], kl * drawn, atol=2e-5)
    np.testing.assert_allclose(aux["temperature"], 0.5 ** (kl / sigma) * drawn, atol=1e-4)
    np.testing.assert_array_equal(aux["rank"], (log_p > chosen).sum(-1) * drawn)


SEVERAL = Guidance(sigma=0.7, num_decodes=3, return_all_decodes=True, max_new_tokens=5)


@pytest.mark.parametrize(
    ("network", "share_memory"),
    [*((n, None) for n in [*NETWORKS, *VARIANTS]), ("t5", False), ("scalable_t5", False)],
)
def test_kl_equals_two_forward_passes(network, share_memory):
    base_model, params, batch = build(network)
    tokens, aux = predict(guided(base_model, SEVERAL, share_memory), params, batch)
    assert batch["input_tokens_without_source"].shape == (4, 4)
    assert_matches_two_passes(base_model, params, tokens, aux, sigma=0.7)


@pytest.mark.parametrize("network", NETWORKS)
def test_baseline_equals_unmodified_t5x(network):
    base_model, params, batch = build(network)
    several = {"num_decodes": 2, "return_all_decodes": True}
    expected, expected_aux = predict(base_model, params, batch, **several)
    tokens, aux = predict(guided(base_model, Guidance(guide="baseline")), params, batch, **several)
    np.testing.assert_array_equal(tokens, expected)
    np.testing.assert_allclose(aux["scores"], expected_aux["scores"], atol=1e-4)


@pytest.mark.parametrize("network", ["t5", "decoder_only"])
def test_training_and_scoring_are_the_base_classes(network):
    base_model, params, batch = build(network)
    model = (GuidedDecoderOnlyModel if network == "decoder_only" else GuidedEncoderDecoderModel)(
        *get_model_arguments(network)
    )
    plain = make_batch(base_model, [[abs(i) for i in row] for row in MARKED], lengths={"inputs": 8, "targets": 5})

    def measure(model, batch):
        return jax.jit(lambda: (model.loss_fn(params, batch, None)[0], model.score_batch(params, batch)))()

    jax.tree.map(np.testing.assert_array_equal, measure(model, batch), measure(base_model, plain))


def test_default_decoder_params_and_forced_prefix_are_honoured():
    _, params, batch = build("t5")
    model = GuidedEncoderDecoderModel(*get_model_arguments("t5"), default_decoder_params=models.DecoderParams(True, 2))
    tokens, aux = predict(model, params, batch, prompt_with_targets=True)
    assert tokens.shape == aux["kl"].shape == (4, 2, 5)
    np.testing.assert_array_equal(tokens[..., :2], np.broadcast_to([4, 2], (4, 2, 2)))
    assert not aux["temperature"][..., :2].any()


def test_bfloat16_scanned_network_stays_near_float32():
    base_model, params, batch = build("scalable_t5")
    low = GuidedEncoderDecoderModel(
        scalable_t5.Transformer(base_model.module.config.replace(dtype="bfloat16")),
        *get_model_arguments("t5")[1:],
        guidance=SEVERAL,
    )
    exact, rounded = (predict(model, params, batch)[1]["kl"][..., 0] for model in (guided(base_model, SEVERAL), low))
    np.testing.assert_allclose(rounded, exact, atol=0.05)


def test_other_models_are_refused():
    with pytest.raises(KltsError, match="EncoderDecoderModel or a DecoderOnlyModel"):
        guided(object())


def test_on_a_mesh_of_four_devices():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert run.stdout.split() == NETWORKS, run.stderr[-3000:]


def check_on_mesh(network):
    base_model, params, batch = build(network)
    model = guided(base_model, SEVERAL)
    rules = partitioning.standard_logical_axis_rules()
    partitioner = partitioning.PjitPartitioner(num_partitions=2, logical_axis_rules=rules)
    # On CPUs, T5X would put all four devices on one axis.
    partitioner.mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    shapes = {name: value.shape for name, value in batch.items()}
    state = utils.TrainStateInitializer(None, model.get_initial_variables, shapes, partitioner)
    step = partitioner.partition(
        lambda p, b: model.predict_batch_with_aux(p, b, KEY),
        in_axis_resources=(state.train_state_axes.params, partitioner.data_partition_spec),
        out_axis_resources=None,
    )
    tokens, aux = step(jax.device_get(params), batch)
    assert_matches_two_passes(base_model, params, tokens, aux, sigma=0.7)


if __name__ == "__main__":
    for name in NETWORKS:
        check_on_mesh(name)
        print(name)
