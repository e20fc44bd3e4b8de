"""The validated settings of a fine-tuning run."""

import dataclasses
from pathlib import Path

from klts.config import Options, validate_integer
from klts.defaults import DEFAULTS, TRAINING_DEFAULTS
from klts.errors import KltsError


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """How to train.

    Attributes:
      source_dropout: the fraction of examples that are trained without their source.
      steps: optimizer steps, each over `batch_size * accumulate` examples. None is one epoch.
      batch_size: examples in memory at once.
      accumulate: batches per step.
      learning_rate: Adam's peak rate.
      max_input_tokens: a longer prompt is truncated. None is the length that the model was trained at.
      max_target_tokens: a longer reference is truncated.
      template: as for `Sampler.generate`.
      chat: as for `Sampler.generate`.
      save_every: steps between validations, each of which is followed by a checkpoint.
      seed: for the order of examples, the source dropout and the validation split.
    """

    source_dropout: float = TRAINING_DEFAULTS["source_dropout"]
    steps: int | None = None
    batch_size: int = TRAINING_DEFAULTS["batch_size"]
    accumulate: int = TRAINING_DEFAULTS["accumulate"]
    learning_rate: float = TRAINING_DEFAULTS["learning_rate"]
    max_input_tokens: int | None = None
    max_target_tokens: int = TRAINING_DEFAULTS["max_target_tokens"]
    template: str | Path | None = None
    chat: bool | None = None
    save_every: int = TRAINING_DEFAULTS["save_every"]
    seed: int = DEFAULTS["seed"]

    def __post_init__(self) -> None:
        check_source_dropout(self.source_dropout)
        for name in ("steps", "batch_size", "accumulate", "max_target_tokens", "save_every"):
            if (name, getattr(self, name)) != ("steps", None):
                validate_integer(name, getattr(self, name), 1, 10**8 if name in ("steps", "save_every") else 4096)
        if not isinstance(self.learning_rate, int | float) or not 0 < self.learning_rate <= 1:
            raise KltsError(f"learning_rate must be above 0 and at most 1, not {self.learning_rate!r}")
        self.build_options()

    def build_options(self) -> Options:
        shared = {name: getattr(self, name) for name in ("max_input_tokens", "template", "chat", "seed")}
        return Options(max_new_tokens=self.max_target_tokens, **shared)


def check_source_dropout(rate: float) -> None:
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate <= 1:
        raise KltsError(f"source_dropout must be between 0 and 1, not {rate!r}")
