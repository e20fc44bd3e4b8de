"""A sweep inside T5X's eval.py: a model that decodes at every setting of a grid, and a logger for the report."""

import itertools
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import seqio
import tensorflow as tf
from jaxtyping import Array, PyTree

from klts.compat.output_rows import convert_row
from klts.config import SETTING_NAMES, Setting
from klts.evaluation import sweeps
from klts.evaluation.grids import Grid, GridPoint, build_sigma_grid, expand_grid
from klts.judging.model_judge import find_judge
from klts.report.sweep import write_report
from klts.storage.manifests import VERSION_FIELDS
from klts.storage.record_log import Record
from klts.t5x.features import SIGMA
from klts.t5x.guidance import DEFAULT_SIGMA, Guidance
from klts.t5x.prediction import Features, Prediction
from klts.t5x.task_metrics import wrap_metrics
from klts.text.files import is_url


class Sweep:
    """The settings of `grid` or else of `sigmas`, each completed by `guidance`. Without either, the default grid."""

    def __init__(
        self, guidance: Guidance, grid: Grid | str | None = None, sigmas: Sequence[float] | None = None
    ) -> None:
        shared = {name: getattr(guidance, name) for name in SETTING_NAMES}
        grid = grid or (build_sigma_grid(sigmas) if sigmas else sweeps.DEFAULT_GRID)
        self.points: list[GridPoint] = expand_grid(grid, shared)
        self.settings = list(dict.fromkeys(point.setting for point in self.points))
        self.sample_count, self.seed = guidance.num_decodes or sweeps.DEFAULT_SAMPLES, guidance.seed


def add_task_metrics(name: str, sweep: Sweep) -> str:
    """Makes the task `name` report its own metrics for each setting, and log its samples."""
    labels = {point.setting: ", ".join(filter(None, [point.group, point.label])) for point in reversed(sweep.points)}
    return wrap_metrics(name, True, [f"{labels[setting]}/" for setting in sweep.settings])


def decode_all_settings(model: Any, sweep: Sweep) -> Any:
    """Makes the guided `model` return the decodes of every setting, all from the same random key."""
    predict = model.predict_batch_with_aux

    def predict_group(params: PyTree, batch: Features, rng: Array | None, settings: list[Setting]) -> Prediction:
        def predict_setting(values: dict[str, Array]) -> Prediction:
            sigma = jnp.where(jnp.isnan(values["sigma"]), batch.get(SIGMA, DEFAULT_SIGMA), values["sigma"])
            overrides = values | {"sigma": sigma, "guide": settings[0].resolve_guide()}
            counts = {"num_decodes": sweep.sample_count, "return_all_decodes": True}
            return predict(params, batch, rng, decoder_params=overrides, **counts)

        rows = [setting.get_numeric_params() for setting in settings]
        columns = {name: np.array([row[name] for row in rows], np.float32) for name in rows[0]}  # None becomes NaN
        return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), jax.lax.map(predict_setting, columns))

    def predict_all(params: PyTree, batch: Features, rng: Array | None = None) -> Prediction:
        groups = (list(group) for _, group in itertools.groupby(sweep.settings, Setting.resolve_guide))
        outputs = [predict_group(params, batch, rng, group) for group in groups]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *outputs)

    model.predict_batch_with_aux = predict_all
    return model


class SweepLogger(seqio.Logger):
    """Writes the directory of `klts sweep` as `TASK-sweep-STEP`. `judge` is as for `klts evaluate`."""

    def __init__(self, output_dir: str, *, sweep: Sweep, judge: Any, model_name: str) -> None:
        super().__init__(output_dir)
        self._sweep, self._judge, self._model_name = sweep, find_judge(judge), model_name

    def __call__(self, task_name: str, step: int | None, *, inferences: Mapping[str, Any], **_: Any) -> None:
        target = os.path.join(self.output_dir, f"{task_name}-sweep-{step}")
        run = {"model": self._model_name, "examples": len(inferences["inputs"]), "seed": self._sweep.seed}
        run |= {"num_samples": self._sweep.sample_count}
        with tempfile.TemporaryDirectory() as scratch:
            directory, records = Path(scratch if is_url(target) else target), list(self._iter_records(inferences))
            rows = sweeps.score_sweep(records, self._sweep.points, directory, run, self._judge)
            write_report(directory)
            for file in Path(scratch).iterdir():
                tf.io.gfile.makedirs(target)
                tf.io.gfile.copy(str(file), os.path.join(target, file.name), overwrite=True)
        logging.warning(
            "the report is %s/%s; best setting: %s", target, sweeps.REPORT, sweeps.describe_best_setting(rows)
        )

    def _iter_records(self, inferences: Mapping[str, Any]) -> Iterator[Record]:
        count = self._sweep.sample_count
        for index, inputs in enumerate(inferences["inputs"]):
            for setting_index, setting in enumerate(self._sweep.settings):
                decodes = slice(setting_index * count, (setting_index + 1) * count)
                row = {name: inferences[name][index][decodes] for name in ("response", "prediction_tokens", "tokens")}
                row["aux"] = {name: values[index][decodes] for name, values in inferences["aux_value"].items()}
                row |= {"inputs": inputs, "settings": setting.record() | VERSION_FIELDS}
                yield from (record | {"setting_index": setting_index} for record in convert_row(row, index))
