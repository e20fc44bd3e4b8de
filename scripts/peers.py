"""transformers and CTranslate2, set up to do the same work as klts."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import SIGMA, TOP_P, Workload

Records = list[dict[str, str]]


def load_transformers(directory: Path, dtype: str, device: str) -> tuple[Any, Any]:
    is_t5 = transformers.AutoConfig.from_pretrained(directory).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, padding_side="right" if is_t5 else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return loader.from_pretrained(directory, dtype=getattr(torch, dtype)).to(device).eval(), tokenizer


class SecondStream(transformers.LogitsProcessor):
    """KL guidance as one would add it to transformers: the source-free stream, with its own cache."""

    def __init__(self, model: Any, bare: Any, samples: int) -> None:
        self.model, self.cache = model, None
        # GPU images and Colab ship a transformers that has only the older keyword.
        self.cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.ids, self.mask = (x.repeat_interleave(samples, 0) for x in (bare.input_ids, bare.attention_mask))
        if model.config.is_encoder_decoder:
            self.encoded = (model.get_encoder()(**bare)[0].repeat_interleave(samples, 0),)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        last = input_ids[:, -1:]
        if self.model.config.is_encoder_decoder:
            inputs = {"encoder_outputs": self.encoded, "attention_mask": self.mask, "decoder_input_ids": last}
        else:
            inputs = {"input_ids": self.ids if self.cache is None else last, "logits_to_keep": 1}
        output = self.model(**inputs, **{self.cache_name: self.cache}, use_cache=True)
        self.cache = getattr(output, self.cache_name)
        log_p, log_q = scores.log_softmax(-1), output.logits[:, -1].float().log_softmax(-1)
        kl = (log_p.exp() * (log_p - log_q)).nan_to_num(0.0).sum(-1, keepdim=True)
        return (scores - scores.max(-1, keepdim=True).values) / (0.5 ** (kl / SIGMA)).clamp(min=1e-4)


def make_transformers_runner(
    loaded: tuple[Any, Any], records: Records, workload: Workload, guided: bool, **extra: Any
) -> Callable[[], list[str]]:
    model, tokenizer = loaded

    @torch.inference_mode()
    def run() -> list[str]:
        def tokenize(field: str) -> Any:
            return tokenizer([r[field] for r in records], return_tensors="pt", padding=True).to(model.device)

        processors = [SecondStream(model, tokenize("prompt_without_source"), workload.samples)] if guided else []
        ids = model.generate(
            **tokenize("prompt"),
            do_sample=True,
            top_k=0,
            top_p=TOP_P,
            temperature=1.0,
            num_return_sequences=workload.samples,
            min_new_tokens=workload.new_tokens,
            max_new_tokens=workload.new_tokens,
            logits_processor=transformers.LogitsProcessorList(processors),
            **extra,
        )
        return tokenizer.batch_decode(ids[:, -workload.new_tokens :])

    return run


@torch.inference_mode()
def generate_from_ids(model: Any, ids: list[int], end_ids: tuple[int, ...], **keywords: Any) -> int:
    """Samples one response until it ends, and returns its token count."""
    inputs = torch.tensor([ids], device=model.device)
    sampling = {"do_sample": True, "top_k": 0, "top_p": TOP_P, "temperature": 1.0, "eos_token_id": list(end_ids)}
    outputs = model.generate(inputs, attention_mask=torch.ones_like(inputs), **sampling, **keywords)
    return outputs.shape[1] - (1 if model.config.is_encoder_decoder else len(ids))


def load_ctranslate2(directory: Path, scratch: Path, is_t5: bool, compute_type: str, device: str) -> Any:
    import ctranslate2

    converted = scratch / "ctranslate2"
    if not converted.exists():
        ctranslate2.converters.TransformersConverter(str(directory)).convert(str(converted))
    kind = ctranslate2.Translator if is_t5 else ctranslate2.Generator
    return kind(str(converted), device=device, compute_type=compute_type, intra_threads=os.cpu_count())


def make_ctranslate2_runner(
    engine: Any, tokenizer: Any, records: Records, workload: Workload
) -> Callable[[], list[str]]:
    sampling = {
        "beam_size": 1,
        "sampling_topk": 0,
        "sampling_topp": TOP_P,
        "num_hypotheses": workload.samples,
    }
    new = workload.new_tokens

    def run() -> list[str]:
        prompts = [tokenizer.convert_ids_to_tokens(tokenizer(r["prompt"]).input_ids) for r in records]
        if hasattr(engine, "translate_batch"):
            results = engine.translate_batch(prompts, min_decoding_length=new, max_decoding_length=new, **sampling)
            outputs = [tokens for result in results for tokens in result.hypotheses]
        else:
            lengths = {"min_length": new, "max_length": new, "include_prompt_in_result": False}
            outputs = [
                tokens
                for result in engine.generate_batch(prompts, **lengths, **sampling)
                for tokens in result.sequences
            ]
        if {len(tokens) for tokens in outputs} != {new}:
            raise RuntimeError(f"CTranslate2 made {sorted({len(t) for t in outputs})} tokens, not {new}")
        return [tokenizer.convert_tokens_to_string(tokens) for tokens in outputs]

    return run
