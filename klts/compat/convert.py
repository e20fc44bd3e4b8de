"""Converts a T5 between Hugging Face's layout and T5X's. Needs no T5X."""

import shutil
import string
import tempfile
from pathlib import Path

from klts.compat.checkpoint_store import write_checkpoint
from klts.compat.model_files import T5XModelFiles, copy_file, count_sentinels, find_model_files
from klts.compat.t5_network import build_network_config, get_tensor_shapes, iter_t5x_parameters
from klts.errors import KltsError
from klts.models.hub import ModelFiles
from klts.models.loader import Checkpoint, save_tensors
from klts.models.registry import build_model
from klts.models.tokenizer_loader import SENTENCEPIECE_FILE

_MODEL_GIN = string.Template("""\
# Written by `klts convert`. If this directory moves, change the two paths.
from __gin__ import dynamic_registration

import seqio
from klts.t5x import flags as klts_flags  # finds klts/gin/; remove this line to run without klts
from t5x import adafactor
from t5x import models
from t5x.examples.t5 import network

CHECKPOINT_PATH = $checkpoint
seqio.SentencePieceVocabulary.sentencepiece_model_file = $vocabulary
seqio.SentencePieceVocabulary.extra_ids = $extra_ids

DTYPE = 'float32'
DROPOUT_RATE = 0.0
VOCABULARY = @seqio.SentencePieceVocabulary()
OPTIMIZER = @adafactor.Adafactor()
MODEL = @models.EncoderDecoderModel()

adafactor.Adafactor.logical_factor_rules = @adafactor.standard_logical_factor_rules()
network.Transformer.config = @network.T5Config()

models.EncoderDecoderModel:
  module = @network.Transformer()
  optimizer_def = %OPTIMIZER
  input_vocabulary = %VOCABULARY
  output_vocabulary = %VOCABULARY

network.T5Config:
  dtype = %DTYPE
  dropout_rate = %DROPOUT_RATE
$network
""")


def convert(model: str, output: Path, vocabulary: str | Path | None = None, revision: str | None = None) -> str:
    """Converts `model` between the T5X and Hugging Face layouts, atomically, and returns the name of the new one."""
    output = output.expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise KltsError(f"{output} exists and is not an empty directory")
    files = find_model_files(model, revision, vocabulary)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
        staging_directory = Path(scratch, "staging")
        staging_directory.mkdir()
        if isinstance(files, T5XModelFiles):
            _from_t5x(files, staging_directory)
        else:
            _to_t5x(files, vocabulary, staging_directory, output)
        staging_directory.replace(output)
    return "Hugging Face" if isinstance(files, T5XModelFiles) else "T5X"


def _to_t5x(files: ModelFiles, vocabulary: str | Path | None, staging_directory: Path, output: Path) -> None:
    network = build_network_config(build_model(files.read_config()))  # refuses before a download
    if not vocabulary and not (files.directory / SENTENCEPIECE_FILE).is_file():
        raise KltsError(f"T5X needs a SentencePiece model, and {files.name} has none; pass --vocabulary")
    vocabulary = vocabulary or files.directory / SENTENCEPIECE_FILE
    extra_ids = count_sentinels(copy_file(vocabulary, staging_directory / SENTENCEPIECE_FILE), network["vocab_size"])
    checkpoint = Checkpoint(files)
    write_checkpoint(iter_t5x_parameters(checkpoint), staging_directory / "checkpoint_0")
    text = _MODEL_GIN.substitute(
        checkpoint=repr(str(output / "checkpoint_0")),
        vocabulary=repr(str(output / SENTENCEPIECE_FILE)),
        extra_ids=extra_ids,
        network="\n".join(f"  {k} = {v!r}" for k, v in build_network_config(checkpoint.model).items()),
    )
    (staging_directory / "model.gin").write_text(text, "utf-8")


def _from_t5x(files: T5XModelFiles, staging_directory: Path) -> None:
    checkpoint = Checkpoint(files)
    tensors = {name: checkpoint.read_tensor(name, shape) for name, shape in get_tensor_shapes(checkpoint.model).items()}
    shutil.copytree(files.directory, staging_directory, dirs_exist_ok=True)
    save_tensors(tensors, staging_directory / "model.safetensors", {"format": "pt"})
