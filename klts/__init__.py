"""KL-divergence guided temperature sampling for JAX and T5X."""

import importlib
import logging
from typing import Any

from klts.errors import KltsError
from klts.version import VERSION

__version__ = VERSION

# klts wants only tokenizers and configs of transformers, so this notice would mislead.
logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())

# Imported on first use, so that `klts --help` does not wait for JAX.
_LAZY_IMPORTS = {
    "Example": "klts.text.examples",
    "Options": "klts.config",
    "Sample": "klts.outputs",
    "Sampler": "klts.sampler",
    "Setting": "klts.config",
    "calibrate": "klts.evaluation.calibration",
    "evaluate": "klts.evaluation.summary",
    "finetune": "klts.training.finetune",
    "generate_tokens": "klts.own_model",
    "half_life_temperature": "klts.decoding.guides",
    "kl_guided_sample": "klts.compat.sampling",
    "read_examples": "klts.text.files",
    "sample_next_token": "klts.own_model",
    "sweep": "klts.evaluation.sweeps",
    "temperature_sample": "klts.compat.sampling",
    "write_report": "klts.report.sweep",
}
__all__ = ["KltsError"]
__all__ += list(_LAZY_IMPORTS)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'klts' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_IMPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
