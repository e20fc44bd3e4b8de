"""Builds OpenAI's completion objects, with klts's fields on each choice."""

import time
import uuid
from typing import Any

from klts.engine.sequence import Sequence
from klts.outputs import Sample

_TOKEN_FIELDS = ("tokens", "kl", "temperature", "rank")
_JUDGE_FIELDS = ("attribution", "accepted", "rejection", "sentences")
_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", None: None}


class ResponseBuilder:
    """For the request of `sequence`. It tracks what each choice has sent, so that a chunk holds only what is new."""

    def __init__(self, sequence: Sequence, has_logprobs: bool) -> None:
        self._header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        self._header |= {name: sequence.metadata[name] for name in ("model", "seed")}
        self._prompt_token_count, self._has_logprobs = len(sequence.prompt.ids), has_logprobs
        self._sent: dict[int, Sample] = {}

    def build_completion(self, samples: list[Sample]) -> dict[str, Any]:
        choices = [self._build_choice(sample, "message") for sample in sorted(samples, key=lambda s: s.sample)]
        return self._header | {"object": "chat.completion", "choices": choices, "usage": self._build_usage()}

    def build_chunk(self, sample: Sample) -> dict[str, Any]:
        return self._header | {"object": "chat.completion.chunk", "choices": [self._build_choice(sample, "delta")]}

    def build_usage_chunk(self) -> dict[str, Any]:
        return self._header | {"object": "chat.completion.chunk", "choices": [], "usage": self._build_usage()}

    def _build_choice(self, sample: Sample, key: str) -> dict[str, Any]:
        previous, outputs = self._sent.get(sample.sample), sample.get_json_outputs()
        self._sent[sample.sample] = sample
        # The end token is no part of the content.
        new = slice(len(previous.tokens) if previous else 0, len(sample.tokens) - (sample.finish_reason == "eos"))
        lists = {name: outputs[name][new] for name in (*_TOKEN_FIELDS, "log_prob")}
        entries = [
            {"token": token, "logprob": log_prob, "bytes": list(token.encode()), "top_logprobs": []}
            | {"kl": kl, "temperature": temperature}
            for token, kl, temperature, _, log_prob in zip(*lists.values(), strict=True)
        ]
        content = sample.response[len(previous.response) if previous else 0 :]
        return {
            "index": sample.sample,
            key: ({} if previous else {"role": "assistant"}) | {"content": content},
            "finish_reason": _FINISH_REASONS[sample.finish_reason],
            "logprobs": {"content": entries} if self._has_logprobs else None,
            **{name: lists[name] for name in _TOKEN_FIELDS},
            **{name: outputs[name] for name in _JUDGE_FIELDS if name in outputs},
        }

    def _build_usage(self) -> dict[str, int]:
        prompt_count, count = self._prompt_token_count, sum(len(sample.token_ids) for sample in self._sent.values())
        return {"prompt_tokens": prompt_count, "completion_tokens": count, "total_tokens": prompt_count + count}
