"""Records what transformers computes on the tests' inputs, so that the tests need no torch.

python scripts/record_transformers.py [NAME ...]      # needs the `peers` extra
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import klts

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import oracle
import tiny


def load_model(directory: Path, is_t5: bool) -> Any:
    loader = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    if hasattr(transformers.AutoConfig.from_pretrained(directory), "text_config"):
        loader = transformers.AutoModelForImageTextToText
    model, info = loader.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    missing = [name for name in info["missing_keys"] if "vision" not in name and "multi_modal" not in name]
    if missing or info["unexpected_keys"]:
        raise RuntimeError(f"transformers misses {missing}, and does not expect {info['unexpected_keys']}")
    return model.eval()


@torch.inference_mode()
def compute_logits(model: Any, prompt: list[int], continuation: list[int]) -> np.ndarray:
    """One prompt alone, with no cache and no padding."""
    if model.config.is_encoder_decoder:
        start = model.prepare_decoder_input_ids_from_labels(torch.tensor([continuation]))
        masks = {"attention_mask": torch.ones(1, len(prompt)), "decoder_attention_mask": torch.ones_like(start)}
        return model(torch.tensor([prompt]), decoder_input_ids=start, **masks).logits[0].numpy()
    return model(torch.tensor([prompt + continuation[:-1]])).logits[0, len(prompt) - 1 :].numpy()


def record(name: str, directory: Path, longest: int) -> dict[str, np.ndarray]:
    sampler = klts.Sampler.from_pretrained(directory)
    model, vocab = load_model(directory, sampler.model.is_encoder_decoder), sampler.model.vocab_size
    prompts, continuations = oracle.token_cases(vocab, longest)
    expected = np.stack([compute_logits(model, p, c.tolist()) for p, c in zip(prompts, continuations, strict=True)])
    logit_error = np.abs(oracle.forward(sampler.model, sampler.params, prompts, continuations) - expected).max()

    replayed, ours = [], []
    for sample in sampler.generate(oracle.RECORDS, **oracle.REPLAY):
        prompt, ids = sampler.prompts(sample.example, **oracle.REPLAY), sample.token_ids
        streams = (compute_logits(model, stream, ids) for stream in (prompt.ids, prompt.ids_without_source))
        log_p, log_q = (torch.from_numpy(x).double().log_softmax(-1).numpy() for x in streams)
        kl, drawn = (np.exp(log_p) * (log_p - log_q)).sum(-1), log_p[np.arange(len(ids)), ids]
        replayed.append(np.column_stack([ids, kl, 0.5**kl, (log_p > drawn[:, None]).sum(-1), drawn]))
        ours.append(np.column_stack([ids, sample.kl, sample.temperature, sample.rank, sample.log_prob]))
    errors = np.abs(np.concatenate(replayed) - np.concatenate(ours)).max(0)
    print(f"| {name} | {logit_error:.0e} | {errors[1]:.0e} | {errors[2]:.0e} | {errors[3]:.0f} |", flush=True)
    return {
        f"{name}:logits": expected[..., oracle.kept_columns(vocab)],
        f"{name}:replay": np.concatenate(replayed),
    }


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Largest difference | logits | KL | temperature | rank |\n|---|---|---|---|---|")
    recorded, names = dict(np.load(oracle.RECORDING)), sys.argv[1:] or [*tiny.CONFIGS, *oracle.REAL_MODELS]
    with tempfile.TemporaryDirectory() as scratch:
        for family in filter(names.__contains__, tiny.CONFIGS):
            longest = oracle.LONGEST.get(family, oracle.LONG)
            recorded |= record(family, tiny.write(family, Path(scratch, family)), longest)
    for name in filter(names.__contains__, oracle.REAL_MODELS):
        recorded |= record(name, klts.Sampler.from_pretrained(name, lazy=True).files.directory, oracle.LONG)
    np.savez_compressed(oracle.RECORDING, **recorded)


if __name__ == "__main__":
    main()
