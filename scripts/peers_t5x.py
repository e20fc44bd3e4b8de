"""Stock T5X, unguided, and guided klts inside T5X, for benchmark.py."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import seqio
from flax import traverse_util
from t5x import decoding, models
from t5x.examples.t5 import network
from transformers import AutoTokenizer
from workloads import SIGMA, TOP_P, Workload, make_records

from klts.compat.t5_network import build_network_config, iter_t5x_parameters
from klts.models.hub import ModelFiles
from klts.models.loader import Checkpoint
from klts.t5x.guidance import Guidance
from klts.t5x.models import guided

UNGUIDED, GUIDED = "T5X, unguided", "klts in T5X, guided"


@functools.cache
def load_t5x_model(name: str) -> tuple[Any, Any, Any]:
    """A Hugging Face T5 as a stock T5X model in float32, with its parameters and tokenizer."""
    files = ModelFiles.find(name)
    checkpoint = Checkpoint(files)
    config = network.T5Config(**build_network_config(checkpoint.model))
    vocabulary = seqio.PassThroughVocabulary(config.vocab_size, eos_id=1)
    sampler = functools.partial(decoding.temperature_sample, topk=0, topp=TOP_P)
    model = models.EncoderDecoderModel(network.Transformer(config), vocabulary, vocabulary, None, sampler)
    flat = {path: jax.device_put(array.astype(np.float32)) for path, array in iter_t5x_parameters(checkpoint)}
    return model, traverse_util.unflatten_dict(flat, sep="/"), AutoTokenizer.from_pretrained(files.directory)


def make_t5x_runners(name: str, workload: Workload) -> dict[str, Callable[[], np.ndarray]]:
    """The two systems by label. A call returns `[prompts, samples, new_tokens]`, and the first compiles."""
    base_model, params, tokenizer = load_t5x_model(name)
    records = make_records(workload, tokenizer)
    fields = {"encoder_input_tokens": "prompt", "input_tokens_without_source": "prompt_without_source"}
    batch = {key: np.int32([tokenizer(record[field]).input_ids for record in records]) for key, field in fields.items()}
    batch["decoder_input_tokens"] = np.zeros((workload.prompts, workload.new_tokens), np.int32)

    def make_runner(model: Any) -> Callable[[], np.ndarray]:
        @jax.jit
        def predict(params: Any, batch: Any) -> Any:
            # An end token that cannot be sampled fixes the length.
            decoder_params = {"eos_id": base_model.output_vocabulary.vocab_size}
            return model.predict_batch_with_aux(params, batch, None, decoder_params, True, workload.samples)

        return lambda: jax.device_get(predict(params, batch))[0]

    return {
        UNGUIDED: make_runner(base_model),
        GUIDED: make_runner(guided(base_model, Guidance(sigma=SIGMA, top_p=TOP_P))),
    }
