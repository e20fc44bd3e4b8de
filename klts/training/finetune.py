"""A fine-tuning run in a directory from which it resumes."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from klts.errors import KltsError, make_unknown_name_error
from klts.migrations import migrate_identities
from klts.models.hub import FINETUNE_MANIFEST, SMALL_FILES
from klts.models.loader import save_model
from klts.sampler import Sampler
from klts.signals import defer_signals, raise_on_sigterm
from klts.storage.files import OVERWRITE_ADVICE, lock_output, refuse_same_file, write_json
from klts.storage.manifests import init_run_directory
from klts.text.examples import Example, as_examples, digest_examples
from klts.text.templates import find_template
from klts.training.checkpoint import History
from klts.training.config import TrainingConfig
from klts.training.data import tokenize_examples
from klts.training.trainer import Trainer

CHECKPOINT, HISTORY, WEIGHTS = "training.checkpoint", "history.json", "model.safetensors"
_CONFIG_NAMES = tuple(field.name for field in dataclasses.fields(TrainingConfig))
_MAX_VALIDATION_EXAMPLES = 256


def finetune(
    model: str | Path,
    examples: Iterable[Any],
    output: str | Path,
    *,
    validation: Iterable[Any] | None = None,
    revision: str | None = None,
    vocabulary: str | Path | None = None,
    shard_weights: bool | int = False,
    overwrite: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **keywords: Any,
) -> History:
    """Trains a model to write each example's `reference`, and returns the losses at each validation.

    Args:
      model: a Hugging Face name or a directory.
      examples: records with a `reference`.
      output: a directory. A second call with the same arguments continues from its checkpoint.
      validation: records to validate on. None holds out a twentieth of `examples`.
      revision, vocabulary, shard_weights: as for `Sampler.from_pretrained`.
      overwrite: replaces a run that is in `output`.
      progress: called with the number of finished steps and their total.
      **keywords: the fields of `TrainingConfig`.
    """
    for name in keywords.keys() - set(_CONFIG_NAMES):
        raise make_unknown_name_error("setting", name, _CONFIG_NAMES)
    if jax.process_count() > 1:
        raise KltsError("fine-tuning runs in one process, on all of its devices")
    config, directory = TrainingConfig(**keywords), Path(output)
    training, held_out = _split_examples(list(as_examples(examples)), validation, config.seed)
    sampler = Sampler.from_pretrained(
        model, revision=revision, vocabulary=vocabulary, dtype="float32", shard_weights=shard_weights, lazy=True
    )
    refuse_same_file([sampler.files.directory], [directory])
    tokenized, count = tokenize_examples(training + held_out, sampler, config), len(training)
    step_count = config.steps or -(-count // (config.batch_size * config.accumulate))
    manifest = sampler.provenance | dataclasses.asdict(config) | {"steps": step_count}
    manifest |= {"template": config.template and find_template(config.template).name}
    manifest |= {"input": digest_examples(training + held_out)}
    del manifest["save_every"]  # it does not change the weights

    _ = sampler.params  # an earlier result is not deleted for a model that cannot load
    with lock_output(directory / CHECKPOINT), raise_on_sigterm():
        owned_names = [HISTORY, CHECKPOINT, WEIGHTS, *SMALL_FILES]
        init_run_directory(directory / FINETUNE_MANIFEST, manifest, owned_names, overwrite, migrate_identities)
        if not (directory / HISTORY).exists():  # written last, so it marks a finished run
            trainer = Trainer(sampler, tokenized[:count], tokenized[count:], config, step_count, directory / CHECKPOINT)
            trainer.train(progress)
            with defer_signals():
                save_model(sampler.model, trainer.progress.state.params, sampler.files, directory)
                write_json(directory / HISTORY, trainer.progress.history)
        elif not (directory / WEIGHTS).is_file():
            raise KltsError(f"{directory} holds a finished run, but its {WEIGHTS} is missing; {OVERWRITE_ADVICE}")
        (directory / CHECKPOINT).unlink(missing_ok=True)
    return json.loads((directory / HISTORY).read_bytes())


def _split_examples(
    examples: list[Example], validation: Iterable[Any] | None, seed: int
) -> tuple[list[Example], list[Example]]:
    if validation is None:
        count = min(max(len(examples) // 20, 1), _MAX_VALIDATION_EXAMPLES)
        shuffled = [examples[i] for i in np.random.default_rng(seed).permutation(len(examples))]
        examples, validation = shuffled[count:], shuffled[:count]
    held_out = list(as_examples(validation))
    for example in examples + held_out:
        if not example.references:
            raise example.make_error("reference", "is missing; it is the text to train on")
    if not examples or not held_out:
        raise KltsError("fine-tuning needs an example to train on, and another to validate on")
    return examples, held_out
