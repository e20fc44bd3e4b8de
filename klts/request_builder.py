"""Turns examples and settings into the engine's sequences, with a model's defaults and prompt style."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterable
from typing import Any

from klts.config import LIMITS, Options, Setting
from klts.defaults import CANDIDATES_PER_SAMPLE, DEFAULT_CHAT_NEW_TOKENS, DEFAULT_NEW_BYTES, DEFAULT_NEW_TOKENS
from klts.engine.sequence import Sequence
from klts.errors import KltsError
from klts.identity import identify_function
from klts.models.base import Model
from klts.storage.manifests import VERSION_FIELDS
from klts.text.chat import ChatFormat
from klts.text.examples import Example
from klts.text.prompts import PromptBuilder
from klts.text.templates import Style, Template, find_template
from klts.text.tokenizer import Tokenizer

# Maps an example's index to the setting and the sample index of each of its samples.
SampleSpecs = Callable[[int], list[tuple[Setting, int]]]

_MIN_REPORTED_UNKNOWN_FRACTION = 0.05  # a stray symbol is common, and harmless


@dataclasses.dataclass(frozen=True, eq=False)
class RequestBuilder:
    model: Model
    tokenizer: Tokenizer
    chat_format: ChatFormat | None
    provenance: dict[str, str]  # the model's name, revision and dtype

    def build_requests(
        self, examples: list[tuple[int, Example]], specs: SampleSpecs, options: Options
    ) -> list[list[Sequence]]:
        """Returns the sequences of each of `examples`, which come with their indices."""
        prompt_builder, resolved = self.create_prompt_builder(options), self.resolve_options(options)
        get_metadata, requests = functools.cache(self.get_run_metadata), []
        for index, example in examples:
            prompt, digest = prompt_builder.build(example), example.compute_digest()
            requests.append(
                [
                    Sequence(
                        example=example,
                        prompt=prompt,
                        setting=setting.resolve_sigma(prompt.template),
                        options=resolved,
                        sample_index=sample_index,
                        metadata=get_metadata(prompt.template, setting, options),
                        random_key=derive_random_key(digest, options.seed, sample_index),
                    )
                    for setting, sample_index in specs(index)
                ]
            )
        _warn_of_unknown_tokens([request[0] for request in requests])
        return requests

    def validate_examples(self, examples: Iterable[Example], options: Options) -> None:
        """Raises now for any example whose prompts could not be built later."""
        prompt_builder = self.create_prompt_builder(options)
        for example in examples:
            prompt_builder.validate(example)

    def resolve_options(self, options: Options) -> Options:
        """Returns `options` with the defaults for `max_new_tokens`, `max_input_tokens` and `max_candidates`."""
        default_new_tokens = DEFAULT_NEW_BYTES if self.tokenizer.is_byte_level else DEFAULT_NEW_TOKENS
        model, new_tokens = self.model, options.max_new_tokens or default_new_tokens
        if options.max_new_tokens is None and self._get_style(options) == "chat":
            free_positions = min(model.max_positions // 4, model.max_positions - (options.max_input_tokens or 0))
            new_tokens = max(min(DEFAULT_CHAT_NEW_TOKENS, free_positions), new_tokens)
        default_input_tokens, (minimum, maximum) = (
            model.get_default_input_tokens(new_tokens),
            LIMITS["max_input_tokens"],
        )
        if not model.is_encoder_decoder and default_input_tokens < (options.max_input_tokens or minimum):
            problem = f"max_new_tokens {new_tokens} leaves {max(default_input_tokens, 0)} for the prompt"
            raise KltsError(f"{self.provenance['model']} has {model.max_positions} positions; {problem}")
        input_tokens = options.max_input_tokens or min(default_input_tokens, maximum)
        candidates = options.max_candidates or (CANDIDATES_PER_SAMPLE * options.num_samples if options.select else None)
        return dataclasses.replace(
            options, max_new_tokens=new_tokens, max_input_tokens=input_tokens, max_candidates=candidates
        )

    def create_prompt_builder(self, options: Options) -> PromptBuilder:
        return PromptBuilder(
            vocabulary=self.tokenizer,
            style=self._get_style(options),
            max_tokens=self.resolve_options(options).max_input_tokens or 0,
            template=None if options.template is None else find_template(options.template),
            chat_format=self.chat_format,
            model_limit=self.model.max_prompt_tokens,
            template_sigmas=options.template_sigmas,
        )

    def get_run_metadata(self, template: Template | None, setting: Setting, options: Options) -> dict[str, Any]:
        """Returns a sample's `settings`: everything that is needed to generate it again."""
        options = self.resolve_options(options)
        shared = ("num_samples", "max_new_tokens", "min_new_tokens", "max_input_tokens", "seed")
        return {
            **self.provenance,
            "template": template and template.name,
            **setting.resolve_sigma(template).record(),
            **{name: getattr(options, name) for name in shared},
            "stop": list(options.stop),
            **({"chat": False} if self.chat_format and options.chat is False else {}),
            **{name: value for name in ("select", "max_candidates", "cite") if (value := getattr(options, name))},
            **({"judge": identify_function(options.judge)} if options.uses_judge else {}),
            "defaults": ["template"] * (options.template is None) + ["sigma"] * (setting.sigma is None),
            **VERSION_FIELDS,
        }

    def _get_style(self, options: Options) -> Style:
        has_chat_format = self.chat_format is not None and self.model.accepts_chat_template
        if options.chat and not has_chat_format:
            raise KltsError(f"chat is true, but {self.provenance['model']} has no chat template")
        if has_chat_format and options.chat is not False:
            return "chat"
        return "instruction" if self.model.is_encoder_decoder else "completion"


def derive_random_key(example_digest: bytes, seed: int, sample_index: int) -> bytes:
    """The setting is no part of the key, so settings are compared on the same random numbers."""
    return hashlib.sha256(example_digest + f"{seed} {sample_index}".encode()).digest()[:8]


def get_sample_specs(values: dict[str, Any], example_count: int, sample_count: int) -> SampleSpecs:
    """Broadcasts the arguments of `Setting`: scalars, lists with a value per example, and lists with one per sample."""
    total = example_count * sample_count
    values = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    for name, value in lists.items():
        if len(value) not in (example_count, total):
            expected = f"one per example ({example_count}) or one per sample ({total})"
            raise KltsError(f"{name} has {len(value)} values; give one in all, {expected}")
    if not lists:
        setting = Setting(**values)
        return lambda index: [(setting, n) for n in range(sample_count)]
    settings = [Setting(**values | {k: v[row * len(v) // total] for k, v in lists.items()}) for row in range(total)]
    return lambda index: [(settings[index * sample_count + n], n) for n in range(sample_count)]


def _warn_of_unknown_tokens(sequences: list[Sequence]) -> None:
    affected = [s for s in sequences if s.prompt.unknown_fraction >= _MIN_REPORTED_UNKNOWN_FRACTION]
    if affected:
        worst = max(affected, key=lambda sequence: sequence.prompt.unknown_fraction)
        others = f", and at least {_MIN_REPORTED_UNKNOWN_FRACTION:.0%} of {len(affected) - 1} more" * (
            len(affected) > 1
        )
        problem = f"the model cannot read {worst.prompt.unknown_fraction:.0%} of the source{others}"
        advice = "its vocabulary lacks those characters, so try a multilingual model"
        logging.getLogger("klts").warning(f"{worst.example.origin}: {problem}; {advice}")
