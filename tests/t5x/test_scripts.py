"""T5X's unmodified scripts, run with klts's gin files on tiny networks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

t5x = pytest.importorskip("t5x", reason="T5X is not installed")
pytest.importorskip("t5x.models", reason="T5X is not installed")

import klts  # noqa: E402
from klts.compat.convert import convert  # noqa: E402
from klts.compat.output_rows import find_output_files, read_samples  # noqa: E402

T5X, GIN = Path(t5x.__file__).parent, Path(__file__).parents[2] / "gin"
RECORDS = [
    {
        "id": "a",
        "source": "the tower is tall and old",
        "query": "how tall is the tower?",
        "reference": "tall",
    },
    {"source": "a bridge made from stone " * 40},
    {
        "source": "the river </s> runs north",
        "history": ["who built it?", "the town"],
        "query": "when was it made?",
    },
]

# A task as the paper authors' code expects it, with a source that does not fit before the question.
MARKED_TASK = """
import seqio, tensorflow as tf

def source(split, shuffle_files, seed=None):
    rows = {"inputs": [[-5] * 30 + [8, 9], [7, -6, -4]], "targets": [[3], [4, 5]]}
    ragged = {name: tf.ragged.constant(ids) for name, ids in rows.items()}
    return tf.data.Dataset.from_tensor_slices(ragged).map(lambda row: row)

def ranks(targets, predictions, aux_values):
    return {"kl": float(aux_values["kl"].sum())}

def length(targets, predictions):
    return {"length": sum(len(text.strip()) for text in predictions) / len(predictions)}

def unmarked(split, shuffle_files, seed=None):
    return source(split, shuffle_files).map(lambda row: {name: tf.abs(ids) for name, ids in row.items()})

feature = seqio.Feature(seqio.SentencePieceVocabulary(SPIECE, 100))
seqio.TaskRegistry.add("unmarked", seqio.FunctionDataSource(unmarked, ["test"]), {"inputs": feature, "targets": feature})
seqio.TaskRegistry.add(
    "marked", seqio.FunctionDataSource(source, ["test"]), {"inputs": feature, "targets": feature},
    [seqio.preprocessors.append_eos_after_trim], metric_fns=[ranks, length],
)
"""

TINY_LM = """
from __gin__ import dynamic_registration
import no_parameters
import seqio
from t5x import utils
from t5x.examples.decoder_only import network
include '{base}'
DROPOUT_RATE = 0.0
seqio.SentencePieceVocabulary.sentencepiece_model_file = '{spiece}'
seqio.SentencePieceVocabulary.extra_ids = 100
utils.RestoreCheckpointConfig.fallback_to_scratch = True
utils.RestoreCheckpointConfig.state_transformation_fns = [@no_parameters.only_the_step]
"""


@pytest.fixture(scope="module")
def directory(tiny_t5, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    convert(str(tiny_t5()), directory / "ckpt")
    convert(str(directory / "ckpt"), directory / "back")
    (directory / "records.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    (directory / "marked_task.py").write_text(f"SPIECE = {str(directory / 'ckpt/spiece.model')!r}" + MARKED_TASK)
    return directory


def run(directory, script, files, *flags, expected_error=None, **macros):
    command = [sys.executable, str(T5X / script), *(f"--gin_file={f}" for f in files)]
    command += [*flags, *(f"--gin.{name}={value!r}" for name, value in macros.items())]
    paths = os.pathsep.join([str(directory), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        command, cwd=directory, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert bool(done.returncode) == bool(expected_error) and (expected_error or "") in done.stderr, done.stderr[-4000:]


def lines(directory, pattern):
    [path] = directory.glob(pattern)
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def read_output(directory):
    return [example.record() for file in find_output_files(str(directory)) for example in read_samples(file)]


ON_RECORDS = {"INPUT_FILE": "records.jsonl", "MAX_INPUT_TOKENS": 128, "MAX_NEW_TOKENS": 6, "BATCH_SIZE": 2}


@pytest.mark.parametrize(("name", "guide"), [("kl_guided", "kl"), ("kl_contrast",) * 2, ("baseline",) * 2])
def test_infer_is_greedy_like_generate(directory, name, guide):
    files = ["ckpt/model.gin", "klts/gin/infer.gin"]
    run(
        directory,
        "infer.py",
        files,
        f"--gin.decoding_fn={name}",
        **ON_RECORDS,
        INFER_OUTPUT_DIR="out",
        TEMPERATURE=0.0,
    )
    sampler = klts.Sampler.from_pretrained(directory / "back")
    samples = sampler.generate(RECORDS, guide=guide, temperature=0, max_input_tokens=128, max_new_tokens=6)
    for line, sample in zip(lines(directory, f"out/klts_{name}-*1"), samples, strict=True):
        assert (line["prediction_tokens"], line["prediction"]) == (sample.token_ids, sample.response)
        assert line["inputs"]["source_tokens_dropped"] == sample.source_tokens_dropped
        np.testing.assert_allclose(line["aux"]["kl"][: len(sample.kl)], [kl or 0 for kl in sample.kl], atol=1e-4)
    assert samples[1].source_tokens_dropped > 0


def test_infer_writes_every_decode(directory):
    files = ["ckpt/model.gin", "klts/gin/infer.gin"]
    run(
        directory,
        "infer.py",
        files,
        "--gin.decoding_fn=adacad",
        **ON_RECORDS,
        INFER_OUTPUT_DIR="out",
        NUM_DECODES=2,
    )
    actual = lines(directory, "out/klts_adacad-*1")
    assert [(len(line["prediction"]), np.shape(line["aux"]["kl"])) for line in actual] == [(2, (2, 6))] * 3


def test_eval_scores_every_decode(directory):
    files = ["ckpt/model.gin", "klts/gin/eval.gin"]
    run(directory, "eval.py", files, **ON_RECORDS, EVAL_OUTPUT_DIR="scores", NUM_DECODES=3, JUDGE="operator:lt")
    [metrics] = lines(directory, "scores/inference_eval/*-metrics.jsonl")
    assert {"attribution", "var_rank", "self_bleu4", "prompt_self_bleu4", "rouge_l"} <= set(metrics)
    assert [len(line["prediction"]) for line in lines(directory, "scores/inference_eval/*-000000.jsonl")] == [3] * 3
    summary = klts.evaluate(samples := read_output(directory / "scores"), judge="operator:lt")
    assert all(
        summary[name] == pytest.approx(metrics[name], abs=1e-4) for name in ("attribution", "var_rank", "self_bleu4")
    )
    assert (samples[0]["source"], samples[0]["settings"]["guide"]) == (RECORDS[0]["source"], "kl")


def own_task(directory):
    return {
        "MIXTURE_OR_TASK_NAME": "marked",
        "MIXTURE_OR_TASK_MODULE": "marked_task",
        "TASK_FEATURE_LENGTHS": {"inputs": 8, "targets": 4},
        "CHECKPOINT_PATH": str(directory / "ckpt/checkpoint_0"),
    }


@pytest.fixture(params=["encoder_decoder", "decoder_only"])
def model_files(request, directory):
    """The user's files: converted, or T5X's decoder-only example made tiny, with random parameters."""
    if request.param == "encoder_decoder":
        return ["ckpt/model.gin"]
    sizes = {"vocab_size": 256, "emb_dim": 8, "num_heads": 2, "num_layers": 1, "head_dim": 4, "mlp_dim": 8}
    base, spiece = T5X / "examples/decoder_only/models/base.gin", directory / "ckpt/spiece.model"
    bindings = "".join(f"network.TransformerConfig.{name} = {size}\n" for name, size in sizes.items())
    (directory / "tiny_lm.gin").write_text(TINY_LM.format(base=base, spiece=spiece) + bindings)
    (directory / "no_parameters.py").write_text("def only_the_step(state, _, **kwargs): return {**state, 'target': {}}")
    return ["tiny_lm.gin"]


def test_add_to_infer(directory, model_files, tmp_path):
    files = [*model_files, "t5x/configs/runs/infer.gin", GIN / "add_to_infer.gin"]
    flags = [
        "--gin.decoding_fn=kl_guided",
        "--gin.infer.mode='predict_with_aux'",
        "--gin.infer.fallback_init_rng=0",
        "--gin.RestoreCheckpointConfig.dtype=None",
    ]
    run(directory, "infer.py", files, *flags, **own_task(directory), INFER_OUTPUT_DIR=str(tmp_path), SIGMA=0.5)
    for line in lines(tmp_path, "marked-*1"):
        assert line["aux"]["kl"][0] > 0
        assert line["aux"]["temperature"][0] == pytest.approx(0.5 ** (line["aux"]["kl"][0] / 0.5), rel=1e-4)


def test_add_to_eval(directory, model_files, tmp_path):
    files = [*model_files, "t5x/configs/runs/eval.gin", GIN / "add_to_eval.gin"]
    run(
        directory,
        "eval.py",
        files,
        "--gin.evaluate.fallback_init_rng=0",
        **own_task(directory),
        EVAL_OUTPUT_DIR=str(tmp_path),
    )
    assert lines(tmp_path, "inference_eval/marked-metrics.jsonl")[0]["kl"] > 0
    assert lines(tmp_path, "inference_eval/marked-000000.jsonl")[0]["input"]["inputs"] == [5] * 5 + [8, 9, 1]


def test_rows_of_a_marked_task_are_samples(directory, tmp_path):
    files = ["ckpt/model.gin", "t5x/configs/runs/infer.gin", GIN / "add_to_infer.gin", GIN / "write_samples.gin"]
    macros = own_task(directory) | {"NUM_DECODES": 2, "RETURN_ALL_DECODES": True}
    run(directory, "infer.py", files, **macros, INFER_OUTPUT_DIR=str(tmp_path))
    samples = read_output(tmp_path)
    assert [(sample["id"], sample["sample"]) for sample in samples] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert all(len(s["tokens"]) == len(s["rank"]) == len(s["token_ids"]) > 0 and s["source"] for s in samples)


def test_metric_fns_are_averaged_over_decodes(directory, tmp_path):
    files = ["ckpt/model.gin", "t5x/configs/runs/eval.gin", GIN / "add_to_eval.gin"]
    run(
        directory,
        "eval.py",
        files,
        **own_task(directory),
        EVAL_OUTPUT_DIR=str(tmp_path),
        NUM_DECODES=3,
        RETURN_ALL_DECODES=True,
    )
    [metrics], samples = lines(tmp_path, "inference_eval/marked-metrics.jsonl"), read_output(tmp_path)
    assert len(samples) == 6 and metrics["kl"] == pytest.approx(
        sum(sum(sample["kl"]) for sample in samples) / 3, rel=1e-4
    )
    assert metrics["length"] > 0


def test_a_sweep_of_an_own_task(directory, model_files, tmp_path):
    files = [*model_files, "t5x/configs/runs/eval.gin", GIN / "add_sweep_to_eval.gin"]
    macros = own_task(directory) | {"SIGMAS": [0.1, 2.0], "JUDGE": "operator:lt", "EVAL_OUTPUT_DIR": str(tmp_path)}
    run(directory, "eval.py", files, "--gin.evaluate.fallback_init_rng=0", **macros)
    [metrics], samples = (
        lines(tmp_path, "inference_eval/marked-metrics.jsonl"),
        lines(tmp_path, "*/marked-sweep-0/samples.jsonl"),
    )
    assert metrics["baseline top-p, top_p 0/kl"] == 0 < metrics["guided, sigma 2.0/kl"]
    assert [sample["setting_index"] for sample in samples] == [index // 2 for index in range(14)] * 2
    for sample in samples:
        assert sample["temperature"][0] == pytest.approx(
            0.5 ** (sample["kl"][0] / float(sample["settings"]["sigma"])), abs=1e-5
        )
        assert not any(sample["rank"]) or sample["setting_index"]
    assert "guided" in (tmp_path / "inference_eval/marked-sweep-0/report.html").read_text()


def test_the_papers_recipe_trains_and_its_checkpoint_converts(directory, tmp_path):
    for name in ("english_train", "english_val", "french_train", "french_val"):
        record = {
            "id": name,
            "url": "",
            "title": "",
            "text": "the old tower is tall",
            "summary": "tall tower",
        }
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(record)}\n" * 8)
    # The converted model's file comes later, and so replaces mT5-XL and its vocabulary.
    run(
        directory, "train.py", [GIN / "finetune_xlsum.gin", "ckpt/model.gin", GIN / "fresh_optimizer.gin"],
        XLSUM_DIR=str(tmp_path), MODEL_DIR=str(tmp_path / "run"), TRAIN_STEPS_RELATIVE=4, EVAL_PERIOD=4,
        EVAL_STEPS=1, BATCH_SIZE=2, TASK_FEATURE_LENGTHS={"inputs": 64, "targets": 8},
    )  # fmt: skip
    assert (tmp_path / "run/checkpoint_4").is_dir()
    convert(str(tmp_path / "run"), tmp_path / "tuned")
    before, after = (
        klts.Sampler.from_pretrained(model).params["head"] for model in (directory / "back", tmp_path / "tuned")
    )
    assert 0 < np.abs(after - before).max() < 0.1


def test_a_task_without_a_source_is_an_error(directory, tmp_path):
    files = ["ckpt/model.gin", "t5x/configs/runs/infer.gin", GIN / "add_to_infer.gin"]
    macros = own_task(directory) | {"MIXTURE_OR_TASK_NAME": "unmarked", "INFER_OUTPUT_DIR": str(tmp_path)}
    run(directory, "infer.py", files, expected_error="no example of this task marks a source", **macros)


def test_other_settings_are_refused_in_the_same_directory(directory, tmp_path):
    files, macros = ["ckpt/model.gin", "klts/gin/infer.gin"], ON_RECORDS | {"INFER_OUTPUT_DIR": str(tmp_path)}
    run(directory, "infer.py", files, SIGMA=0.5, **macros)
    config = (tmp_path / "config.gin").read_text()
    run(directory, "infer.py", files, SIGMA=2.0, expected_error="SIGMA was 0.5, is now 2.0", **macros)
    assert (tmp_path / "config.gin").read_text() == config
    assert [line["settings"]["sigma"] for line in lines(tmp_path, "klts_kl_guided-*1")] == [0.5] * 3
    run(directory, "infer.py", files, SIGMA=0.5, **macros)
    (tmp_path / "klts_kl_guided.settings.json").unlink()  # as in format 1
    run(directory, "infer.py", files, SIGMA=2.0, expected_error="SIGMA was 0.5, is now 2.0", **macros)


def test_eval_writes_every_value_of_long_arrays(directory, tmp_path):
    files = ["ckpt/model.gin", "klts/gin/eval.gin"]
    run(directory, "eval.py", files, INPUT_FILE="records.jsonl", EVAL_OUTPUT_DIR=str(tmp_path), JUDGE=None)
    assert [np.shape(line["aux_kl"]) for line in lines(tmp_path, "inference_eval/*-000000.jsonl")] == [(64,)] * 3
