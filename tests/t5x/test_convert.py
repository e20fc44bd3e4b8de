"""`klts convert`, both ways. Only the comparison with T5X's network needs T5X."""

import json
import shutil

import fsspec
import jax
import numpy as np
import orbax.checkpoint
import pytest
import safetensors.numpy
import sentencepiece
from click.testing import CliRunner
from flax import traverse_util

from klts import KltsError, Sampler
from klts.cli.convert import command
from klts.compat.checkpoint_store import write_checkpoint
from klts.compat.convert import convert
from klts.compat.t5_network import build_network_config, get_t5x_path, iter_t5x_parameters
from klts.judging.model_judge import find_judge
from klts.models.hub import ModelFiles
from klts.models.loader import Checkpoint

VARIANTS = {
    "v1.1": {},
    "v1.0": {"feed_forward_proj": "relu", "tie_word_embeddings": True},
    "tied_unscaled": {
        "feed_forward_proj": "gated-silu",
        "tie_word_embeddings": True,
        "scale_decoder_outputs": False,
    },
}
INPUTS, TARGETS = np.array([[5, 9, 30, 7, 1]]), np.array([[0, 8, 21]])


def compute_logits(directory):
    checkpoint = Checkpoint(ModelFiles.find(directory))
    model, lengths = checkpoint.model, np.array([5])
    run = jax.jit(lambda params: model.forward(params, model.prefill(params, INPUTS, lengths), lengths, TARGETS))
    return run(checkpoint.load_params(np.dtype("float32")))


def read_tensors(directory):
    return safetensors.numpy.load_file(directory / "model.safetensors")


@pytest.fixture(scope="module")
def converted(tiny_t5, tmp_path_factory):
    original, directory = tiny_t5(), tmp_path_factory.mktemp("converted")
    result = CliRunner().invoke(command, [str(original), str(directory)])
    assert (result.exit_code, result.stdout) == (0, ""), result.output
    return original, directory


@pytest.mark.parametrize("variant", VARIANTS)
def test_there_and_back_keeps_the_logits(variant, tiny_t5, tmp_path):
    original = tiny_t5(**VARIANTS[variant])
    assert convert(str(original), tmp_path / "t5x") == "T5X"
    assert convert(str(tmp_path / "t5x" / "checkpoint_0"), tmp_path / "back") == "Hugging Face"
    np.testing.assert_allclose(compute_logits(tmp_path / "back"), compute_logits(original), atol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_t5x_computes_the_same_logits(variant, tiny_t5):
    network = pytest.importorskip("t5x.examples.t5.network", reason="T5X is not installed")
    directory = tiny_t5(**VARIANTS[variant])
    checkpoint = Checkpoint(ModelFiles.find(directory))
    module = network.Transformer(network.T5Config(**build_network_config(checkpoint.model)))
    params = traverse_util.unflatten_dict(dict(iter_t5x_parameters(checkpoint)), sep="/")
    run = jax.jit(lambda p: module.apply({"params": p}, INPUTS, TARGETS, TARGETS + 1, enable_dropout=False))
    np.testing.assert_allclose(run(params), compute_logits(directory), atol=1e-4)


def test_paths():
    assert get_t5x_path("decoder.block.3.layer.1.EncDecAttention.k.weight") == (
        "decoder/layers_3/encoder_decoder_attention/key/kernel", True)  # fmt: skip
    assert get_t5x_path("encoder.block.0.layer.1.layer_norm.weight") == (
        "encoder/layers_0/pre_mlp_layer_norm/scale", False)  # fmt: skip


def test_an_orbax_run_converts_its_latest_step_with_a_tokenizer(converted, spiece, tmp_path):
    original, directory = converted
    target = traverse_util.unflatten_dict(dict(iter_t5x_parameters(Checkpoint(ModelFiles.find(original)))), sep="/")
    orbax.checkpoint.PyTreeCheckpointer().save(tmp_path / "run/checkpoint_10/state", {"target": target})
    (tmp_path / "run/checkpoint_9").mkdir()
    with pytest.raises(KltsError, match="--vocabulary"):
        convert(str(tmp_path / "run"), tmp_path / "back")
    convert(str(tmp_path / "run"), tmp_path / "back", spiece)
    np.testing.assert_equal(read_tensors(tmp_path / "back"), read_tensors(original))
    text = "who built the old bridge?"
    expected = sentencepiece.SentencePieceProcessor(model_file=str(directory / "spiece.model")).encode(text)
    assert Sampler.from_pretrained(tmp_path / "back", lazy=True).tokenizer.encode(text) == [*expected, 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda step: shutil.rmtree(step / "target.decoder.logits_dense.kernel"), "missing or damaged"),
        (lambda step: (step / "target.decoder.logits_dense.kernel/0.0").write_bytes(b"x"), "damaged"),
        (lambda step: (step / "target.decoder.logits_dense.kernel/0.0").unlink(), "incomplete"),
        (lambda step: (step / "checkpoint").write_text("model_checkpoint_path: x"), "not a readable T5X"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_leaves_nothing(converted, tmp_path, damage, message):
    damage(shutil.copytree(converted[1], tmp_path / "t5x") / "checkpoint_0")
    with pytest.raises(KltsError, match=message):
        convert(str(tmp_path / "t5x"), tmp_path / "back")
    assert [path.name for path in tmp_path.iterdir()] == ["t5x"]


def test_what_t5x_cannot_run_is_refused(converted, tiny_t5, tmp_path):
    with pytest.raises(KltsError, match="not an empty directory"):
        convert(str(converted[0]), converted[1])
    with pytest.raises(KltsError, match="32 position buckets"):
        convert(str(tiny_t5(relative_attention_num_buckets=16)), tmp_path / "out")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(KltsError, match="only T5"):
        convert(str(tmp_path), tmp_path / "out")


def test_the_activation_is_read_through_macros(tiny_t5, tmp_path):
    original = tiny_t5(feed_forward_proj="gated-silu")
    convert(str(original), tmp_path / "t5x")
    gin_file = tmp_path / "t5x/model.gin"
    gin_file.write_text(gin_file.read_text().replace("('silu', 'linear')", "%ACT") + "ACT = ('silu', 'linear')\n")
    convert(str(tmp_path / "t5x"), tmp_path / "back")
    np.testing.assert_allclose(compute_logits(tmp_path / "back"), compute_logits(original), atol=1e-5)
    gin_file.write_text(gin_file.read_text() + "ACT = %UNSET\n")
    with pytest.raises(KltsError, match=r"mlp_activations.*%UNSET is not set"):
        convert(str(tmp_path / "t5x"), tmp_path / "unknown")


@pytest.mark.parametrize("scan_layers", [True, False])
def test_the_scalable_network_computes_the_same_logits(scan_layers, spiece, tmp_path):
    network = pytest.importorskip("t5x.examples.scalable_t5.network", reason="T5X is not installed")
    sizes = {"vocab_size": 256, "emb_dim": 16, "num_heads": 2, "head_dim": 6, "mlp_dim": 24, "num_encoder_layers": 3}
    config = network.T5Config(
        **sizes, num_decoder_layers=2, mlp_activations=("gelu", "linear"), scan_layers=scan_layers
    )
    module, inputs = network.Transformer(config), (INPUTS, TARGETS, TARGETS + 1)
    params = module.init(jax.random.key(0), *inputs, enable_dropout=False)["params"]
    write_checkpoint(traverse_util.flatten_dict(params, sep="/").items(), tmp_path / "checkpoint_0")
    convert(str(tmp_path), tmp_path / "back", spiece)
    expected = module.apply({"params": params}, *inputs, enable_dropout=False)
    np.testing.assert_allclose(compute_logits(tmp_path / "back"), expected, atol=1e-4)


def test_a_checkpoint_is_a_model_by_path_or_url(converted, run, write_records):
    directory, filesystem = converted[1], fsspec.filesystem("memory")
    filesystem.put(str(directory / "checkpoint_0"), "/bucket/run/checkpoint_7", recursive=True)
    filesystem.put(str(directory / "spiece.model"), "/bucket/vocabulary.model")
    filesystem.put(str(converted[0]), "/bucket/hugging_face", recursive=True)
    filesystem.pipe("/bucket/run/checkpoint_6/checkpoint", b"an earlier step")
    filesystem.pipe(
        "/bucket/run/config.gin", b"Vocabulary.sentencepiece_model_file = 'memory://bucket/vocabulary.model'"
    )
    filesystem.put(str(write_records([{"source": "the tower is tall"}])), "/bucket/in.jsonl")

    def generate(model):
        status, output, errors = run("generate", "memory://bucket/in.jsonl", "--model", model, "--max-new-tokens", 6)
        assert status == 0, errors
        return json.loads(output)["token_ids"]

    models = [
        directory,
        directory / "checkpoint_0",
        *(f"memory://bucket/{n}" for n in ("run", "run/checkpoint_7", "hugging_face")),
    ]
    assert list(map(generate, models)) == [generate(converted[0])] * 5
    assert "no config.json and no T5X checkpoint" in run("generate", "--model", "memory://bucket/absent")[2]


def test_other_weights_in_a_checkpoint_change_its_revision(converted, tmp_path):
    copy = shutil.copytree(converted[1], tmp_path / "copy")
    original, before = (
        Sampler.from_pretrained(path, lazy=True).provenance["revision"] for path in (converted[1], copy)
    )
    (chunk := copy / "checkpoint_0/target.decoder.logits_dense.kernel/0.0").write_bytes(chunk.read_bytes()[::-1])
    assert original == before != Sampler.from_pretrained(copy, lazy=True).provenance["revision"]


def test_a_judge_whose_answers_start_with_one_token_is_refused(converted):
    with pytest.raises(KltsError, match="start with the same token"):
        find_judge(converted[1])
