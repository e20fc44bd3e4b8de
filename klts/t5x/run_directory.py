"""Refuses to run T5X's scripts in an output directory that holds a run with other settings.

infer.py would skip the task and keep the old samples, and eval.py would overwrite them.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable
from typing import Any

import jax
import tensorflow as tf
from gin.config import config_str

from klts.errors import KltsError
from klts.presets import GinConfig
from klts.storage.manifests import VERSION_FIELDS, diff_settings
from klts.t5x.guidance import Guidance
from klts.text.examples import digest_examples
from klts.text.files import read_examples

_OUTPUT_MACROS = ("INFER_OUTPUT_DIR", "EVAL_OUTPUT_DIR")


def claim_output_directory(
    directory: str, task_name: str, guidance: Guidance, ignored_macros: tuple[str, ...] = ()
) -> str:
    """Returns `directory`, after storing the run's settings in `TASK.settings.json` or verifying them against it.

    Args:
      task_name: runs of different tasks may share a directory.
      guidance: stored together with every macro that has a literal value.
      ignored_macros: those that may differ between runs.
    """
    config_text, ignored = config_str(), (*_OUTPUT_MACROS, *ignored_macros)
    settings = _read_literal_macros(config_text, ignored) | guidance.record()
    if "INPUT_FILE" in settings:
        settings["input"] = digest_examples(read_examples(os.path.expanduser(settings["INPUT_FILE"])))
    name, config_path = getattr(task_name, "name", task_name), os.path.join(directory, "config.gin")
    path = os.path.join(directory, f"{name}.settings.json")
    patterns = [f"{name}-*", f"tmp-{name}-*/*.COMPLETED", f"inference_eval/{name}-*"]
    if not any(tf.io.gfile.glob(os.path.join(directory, pattern)) for pattern in patterns):
        _write_text(path, json.dumps(settings | VERSION_FIELDS | {"config": config_text}, indent=2))
        return directory
    stored = json.loads(_read_text(path) or "{}")
    if not stored:  # a run of format 1 has only T5X's own record
        macros = _read_literal_macros(_read_text(config_path), ignored)
        stored = json.loads(json.dumps(settings)) | {name: macros[name] for name in macros.keys() & settings.keys()}
    stored_config = stored.pop("config", None)
    if changes := diff_settings(stored, settings, lambda stored, expected: stored):
        is_replaced = _read_literal_macros(_read_text(config_path), ignored) == _read_literal_macros(
            config_text, ignored
        )
        if stored_config and is_replaced:  # infer.py writes it before it calls `infer`
            _write_text(config_path, stored_config)
        raise KltsError(f"{directory} holds a run of {name} with other settings ({changes}); use a new directory")
    return directory


def claim_and_summarize(
    model_dir: str, summary_writer: Any, step: int, *, claim: Callable, summarize: Callable
) -> None:
    """A `summarize_config_fn`, for a run that binds its own output directory. `summarize` is T5X's function."""
    summarize(model_dir=claim(directory=model_dir), summary_writer=summary_writer, step=step)


def _read_text(path: str) -> str:
    with contextlib.suppress(tf.errors.NotFoundError), tf.io.gfile.GFile(path) as file:
        return file.read()
    return ""


def _write_text(path: str, text: str) -> None:
    if jax.process_index() == 0:
        staged = f"{path}.{uuid.uuid4().hex}.partial"  # the shards of a run write it concurrently
        tf.io.gfile.makedirs(os.path.dirname(path))
        with tf.io.gfile.GFile(staged, "w") as file:
            file.write(text)
        tf.io.gfile.rename(staged, path, overwrite=True)


def _read_literal_macros(config_text: str, ignored: tuple[str, ...]) -> dict[str, Any]:
    config, macros = GinConfig(macros_only=False), {}
    config.parse(config_text, "the gin config")
    for name in config.macros.keys() - set(ignored):
        with contextlib.suppress(KltsError, TypeError):  # it calls a function, or is no JSON value
            macros[name] = json.loads(json.dumps(config.resolve(config.macros[name])))
    return dict(sorted(macros.items()))
