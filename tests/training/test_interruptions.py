"""What `finetune` leaves after a signal, a full disk, or success."""

import json
import os
import signal
import stat

import jax.numpy as jnp
import pytest
import safetensors.numpy
import tiny

import klts
from klts.backend.config import BackendConfig
from klts.models.hub import ModelFiles

KEYWORDS = {"steps": 4, "batch_size": 2, "accumulate": 1, "template": "{{ source[:8] }} {{ query }}"}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint(signal_number, t5, records, tmp_path):
    def send_signal(done, total):
        if done == 2:
            assert signal.getsignal(signal_number) != signal.SIG_DFL
            signal.raise_signal(signal_number)

    expected, steps = klts.finetune(t5.files.name, records, tmp_path / "whole", **KEYWORDS), []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        klts.finetune(t5.files.name, records, tmp_path / "run", progress=send_signal, **KEYWORDS)
    signal.signal(signal.SIGINT, previous)
    history = klts.finetune(
        t5.files.name, records, tmp_path / "run", progress=lambda done, _: steps.append(done), **KEYWORDS
    )
    assert (steps[0], history) == (2, expected)


def test_a_checkpoint_is_saved_by_elapsed_time(t5, records, tmp_path, monkeypatch):
    monkeypatch.setattr("klts.training.trainer.MIN_SECONDS_BETWEEN_CHECKPOINTS", 0)
    exists = []
    klts.finetune(
        t5.files.name,
        records,
        tmp_path,
        progress=lambda *_: exists.append((tmp_path / "training.checkpoint").exists()),
        **KEYWORDS,
    )
    assert exists[:2] == [False, True]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_failed_write_has_status_1_and_leaves_nothing_after_resuming(
    is_killed, t5, records, write_records, spawn, run, tmp_path
):
    command = ["finetune", write_records(records), "--model", t5.files.name, "--output", tmp_path / "run", "--steps", 1]
    script = (
        "import resource, signal, sys, klts.cli; resource.setrlimit(resource.RLIMIT_FSIZE, [100_000] * 2);"
        f"resource.setrlimit(resource.RLIMIT_CORE, [0, 0]); signal.signal(signal.SIGXFSZ, signal.SIG_{'DFL' if is_killed else 'IGN'});"
        "import jax; jax.config.update('jax_persistent_cache_min_compile_time_secs', 1e9); sys.exit(klts.cli.main())"
    )
    process = spawn(*command, command=("-c", script))
    process.communicate()
    assert process.returncode == (-signal.SIGXFSZ if is_killed else 1)
    assert run(*command)[0] == 0 and not list((tmp_path / "run").glob(".*"))


def test_the_weights_have_the_umasks_mode_and_must_exist(t5, records, tmp_path):
    previous = os.umask(0o027)
    klts.finetune(t5.files.name, records, tmp_path, **KEYWORDS)
    os.umask(previous)
    assert stat.S_IMODE((tmp_path / "model.safetensors").stat().st_mode) == 0o640
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(klts.KltsError, match=r"model\.safetensors is missing"):
        klts.finetune(t5.files.name, records, tmp_path, **KEYWORDS)


@pytest.mark.parametrize(("family", "embedding"), [("llama3", "model.embed_tokens.weight"), ("t5", "shared.weight")])
def test_the_saved_config_describes_the_trained_weights(family, embedding, records, tmp_path):
    def round_and_copy_head(tensors):
        tensors |= {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()}
        tensors["lm_head.weight"] = tensors[embedding]

    original = tiny.write(family, tmp_path / "original", edit=round_and_copy_head, torch_dtype="bfloat16")
    klts.finetune(original, records, tmp_path / "tuned", **KEYWORDS)
    config = json.loads((tmp_path / "tuned/config.json").read_text())
    assert (config["torch_dtype"], config["dtype"], config["tie_word_embeddings"]) == ("float32", "float32", False)
    assert safetensors.numpy.load_file(tmp_path / "tuned/model.safetensors")[embedding].dtype == "float32"
    backend = BackendConfig.for_platform("gpu")
    before, after = (klts.Sampler(ModelFiles.find(path), None, backend) for path in (original, tmp_path / "tuned"))
    assert (before.dtype, after.dtype, after.model) == ("bfloat16", "float32", before.model)
