import io
import json
import random
import shutil

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece

from klts.models.registry import build_model

WORDS = (
    "the tower is tall and old river runs north of town who built it how long when was a bridge made "
    "from stone Article: Question: Answer: Background: User: Expert: Write full sentence that answers "
    "question. Summarize article in one sentence. expert's reply <b> / _ 0 x ?"
)


@pytest.fixture(scope="session")
def spiece(tmp_path_factory):
    """A small SentencePiece model with T5's special ids."""
    rng, model = random.Random(0), io.BytesIO()
    sentences = (" ".join(rng.choices(WORDS.split(), k=8)) for _ in range(400))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, vocab_size=100, hard_vocab_limit=False,
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1, character_coverage=1.0, num_threads=1, minloglevel=2,
    )  # fmt: skip
    path = tmp_path_factory.mktemp("vocabulary") / "spiece.model"
    path.write_bytes(model.getvalue())
    return path


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory, spiece):
    """Makes a Hugging Face directory with a small random T5, whose config the keywords change."""

    def make(**changes):
        sizes = {"vocab_size": 256, "d_model": 16, "d_kv": 6, "num_heads": 2, "d_ff": 24, "num_layers": 2}
        config = {"model_type": "t5", **sizes, "num_decoder_layers": 1, "eos_token_id": 1}
        config |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, **changes}
        shapes = {k: v for weight in build_model(config).get_weights().values() for k, v in weight.tensors.items()}
        rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("t5")
        tensors = {k: rng.normal(len(shape) == 1, 0.4, shape).astype(np.float32) for k, shape in shapes.items()}
        safetensors.numpy.save_file(tensors, directory / "model.safetensors")
        (directory / "config.json").write_text(json.dumps(config))
        shutil.copy(spiece, directory)
        return directory

    return make
