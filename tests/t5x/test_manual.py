"""Runs the Python examples of docs/t5x.md, and with T5X its first two shell examples."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import klts

PAGE = (Path(__file__).parents[2] / "docs" / "t5x.md").read_text()
TASK_EXAMPLE, FUNCTION_EXAMPLE = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def test_the_task_example_renders_both_prompts(spiece):
    seqio = pytest.importorskip("seqio", reason="seqio is not installed")
    import tensorflow as tf

    def read(split, shuffle_files, seed=None):
        return tf.data.Dataset.from_tensors({"source": "the tower", "query": "how tall?"})

    names = {
        "my_source": seqio.FunctionDataSource(read, ["test"]),
        "vocabulary": seqio.SentencePieceVocabulary(str(spiece)),
    }
    exec(TASK_EXAMPLE, names | {"seqio": seqio, "functools": functools})
    [row] = seqio.get_mixture_or_task("my_task").get_dataset({"inputs": 64}, "test", shuffle=False).as_numpy_iterator()
    assert row["inputs_pretokenized"] == b"the tower" + row["inputs_without_source_pretokenized"]


def test_the_function_example_samples_from_the_stream_with_the_source():
    names = {
        "model_step": lambda params, memory, mask, token, cache: ((mask @ memory)[None], cache),
        "params": None,
        "memory": 50 * jnp.eye(4)[2:],
        "mask_with_source": jnp.array([1.0, 0.0]),
        "mask_without_source": jnp.array([0.0, 1.0]),
        "inputs": np.zeros((1, 3), np.int32),
        "cache": {},
        "key": jax.random.key(0),
        "klts": klts,
    }
    exec(FUNCTION_EXAMPLE, names)
    assert names["tokens"].tolist() == [[[2, 2, 2]]]


def test_the_first_commands_write_samples(tiny_t5, tmp_path, write_records):
    t5x = pytest.importorskip("t5x", reason="T5X is not installed")
    (tmp_path / "t5x").symlink_to(Path(t5x.__file__).parent)
    write_records([{"source": "the tower is tall", "query": "how tall?"}], "qa.jsonl")
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[:2])
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = commands.replace("google/flan-t5-small", str(tiny_t5()))
    script = re.sub(r"klts (evaluate|sweep) \S+", r"\g<0> --judge operator:lt", script)
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert '"prediction"' in (tmp_path / "out/klts_kl_guided-predict_with_aux.jsonl-00000-of-00001").read_text()
    assert '"var_rank"' in done.stdout and "data-details" in (tmp_path / "samples.html").read_text()
    assert (tmp_path / "sweep/attribution_var_rank.pdf").is_file()
