"""The training loop."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from klts.errors import KltsError
from klts.sampler import Sampler
from klts.signals import Terminated, defer_signals, raise_on_sigterm
from klts.training import step as steps
from klts.training.checkpoint import TrainingProgress, restore_checkpoint, save_checkpoint
from klts.training.config import TrainingConfig
from klts.training.data import TokenizedExample, iter_batches, select_examples

MIN_SECONDS_BETWEEN_CHECKPOINTS = 60
_MAX_CHECKPOINT_OVERHEAD = 0.1  # the fraction of the time that checkpoints by elapsed time may take


class Trainer:
    """Trains `sampler`'s weights for `step_count` steps, continuing from `checkpoint_path` if it exists."""

    def __init__(
        self,
        sampler: Sampler,
        examples: list[TokenizedExample],
        validation_examples: list[TokenizedExample],
        config: TrainingConfig,
        step_count: int,
        checkpoint_path: Path,
    ) -> None:
        self._model, self._config = sampler.model, config
        self._examples, self._validation_examples = examples, validation_examples
        self._step_count, self._checkpoint_path = step_count, checkpoint_path
        self._optimizer = steps.make_optimizer(config.learning_rate, step_count)
        state = steps.TrainState(sampler.params, self._optimizer.init(sampler.params))
        if checkpoint_path.exists():
            self.progress = restore_checkpoint(state, self._model, checkpoint_path)
        else:
            self.progress = TrainingProgress(state, [self._validate(state, 0, [])], [])
        self._saved_step, self._next_save_time = self.progress.step, time.monotonic() + MIN_SECONDS_BETWEEN_CHECKPOINTS

    def train(self, report_progress: Callable[[int, int], None]) -> None:
        """Saves a checkpoint after each validation, by elapsed time, and on Ctrl-C or SIGTERM."""
        try:
            with raise_on_sigterm():
                self._validate_if_due()  # a checkpoint may have been saved during a validation
                while self.progress.step < self._step_count:
                    report_progress(self.progress.step, self._step_count)
                    self._run_step()
                    is_due = self._validate_if_due() or time.monotonic() >= self._next_save_time
                    if is_due and self.progress.step < self._step_count:
                        self.save()
                report_progress(self._step_count, self._step_count)
        except (KeyboardInterrupt, Terminated):
            self.save()
            raise

    def save(self) -> None:
        if self.progress.step > self._saved_step:
            start = time.monotonic()
            save_checkpoint(self.progress, self._model, self._checkpoint_path)
            interval = max(MIN_SECONDS_BETWEEN_CHECKPOINTS, (time.monotonic() - start) / _MAX_CHECKPOINT_OVERHEAD)
            self._saved_step, self._next_save_time = self.progress.step, time.monotonic() + interval

    def _run_step(self) -> None:
        config, progress = self._config, self.progress
        size = config.batch_size * config.accumulate
        indices, dropped = select_examples(len(self._examples), progress.step, size, config.source_dropout, config.seed)
        examples = [self._examples[index] for index in indices]
        pairs = [(e.ids_without_source if drop else e.ids, e.target) for e, drop in zip(examples, dropped, strict=True)]
        batches = iter_batches(self._model, pairs, config.batch_size)
        gradients = steps.accumulate_gradients(progress.state.params, self._model, batches)
        if not math.isfinite(gradients.mean_loss):
            raise KltsError(f"the loss is {gradients.mean_loss} at step {progress.step + 1}; try a lower learning_rate")
        with defer_signals():  # the update donates the old state, so an interruption would leave none
            progress.state = steps.apply_gradients(progress.state, gradients, self._optimizer)
            progress.losses.append(gradients.mean_loss)

    def _validate_if_due(self) -> bool:
        progress, step = self.progress, self.progress.step
        if not progress.losses or (step < self._step_count and step % self._config.save_every):
            return False
        entry = self._validate(progress.state, step, progress.losses)
        self.progress = TrainingProgress(progress.state, [*progress.history, entry], [])
        return True

    def _validate(self, state: steps.TrainState, step: int, losses: list[float]) -> dict[str, Any]:
        def compute_loss(pairs: list[tuple[list[int], list[int]]]) -> float:
            batches = iter_batches(self._model, pairs, self._config.batch_size)
            return steps.compute_mean_loss(state.params, self._model, batches)

        examples = self._validation_examples
        return {
            "step": step,
            "training_loss": float(np.mean(losses)) if losses else None,
            "validation_loss": compute_loss([(e.ids, e.target) for e in examples]),
            "validation_loss_without_source": compute_loss([(e.ids_without_source, e.target) for e in examples]),
        }
