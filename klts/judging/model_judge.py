"""The built-in judge: the probability of a model's answer to a multiple-choice question."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from klts.defaults import DEFAULT_MODEL
from klts.engine.scoring import score_first_tokens
from klts.errors import KltsError, get_first_line, make_unknown_name_error
from klts.judging.verdicts import Judge, Pair
from klts.runtime import ModelRuntime
from klts.text.conversations import Turn
from klts.text.prompts import TokenizedText

MAX_RESPONSE_TOKENS = 2048
# A pair gets no score if this fraction of its characters becomes the unknown token.
MAX_UNKNOWN_IN_RESPONSE, MAX_UNKNOWN_IN_SOURCE = 0.2, 0.5


class JudgePrompt(NamedTuple):
    """A format string for a pair of texts, and the answers. The score is the probability of the first ones."""

    text: str
    answers: tuple[str, ...]
    positive_count: int = 1


JUDGE_PROMPTS = {
    "flan": JudgePrompt(
        "Premise: {}\nHypothesis: {}\nDoes the premise entail the hypothesis?\n"
        "OPTIONS:\n- yes\n- it is not possible to tell\n- no",
        ("yes", "it is not possible to tell", "no"),
    ),
    "true": JudgePrompt("premise: {} hypothesis: {}", ("1", "0")),
    "chat": JudgePrompt(
        "Text: {}\n\nStatement: {}\n\nDoes the text support the whole statement? Answer only Yes or No.",
        ("Yes", "yes", "No", "no"),
        positive_count=2,
    ),
}


class ModelJudge:
    """Scores the first token of an encoder-decoder's or a chat model's answer.

    Args:
      model: a name, a directory or a loaded model.
      prompt_format: a key of `JUDGE_PROMPTS`. None chooses by the model's name.
    """

    scores_sentences = penalizes_new_terms = True

    def __init__(self, model: str | Path | ModelRuntime = DEFAULT_MODEL, prompt_format: str | None = None) -> None:
        if prompt_format is not None and prompt_format not in JUDGE_PROMPTS:
            raise make_unknown_name_error("judge format", prompt_format, JUDGE_PROMPTS)
        self.runtime = model if isinstance(model, ModelRuntime) else ModelRuntime.from_pretrained(model, lazy=True)
        files, self.planner = self.runtime.files, self.runtime.planner
        self._chat_format = self.runtime.chat_format if self.runtime.model.accepts_chat_template else None
        if not self.runtime.model.is_encoder_decoder and not self._chat_format:
            raise KltsError(f"judge {files.name}: not a T5 or a chat model; any other model can judge as a function")
        default_format = "chat" if self._chat_format else "true" if "true" in Path(files.name).name.lower() else "flan"
        self._prompt = JUDGE_PROMPTS[prompt_format := prompt_format or default_format]
        # T5 encodes "0" as a space and then the digit, so its first token still differs from that of "1".
        self._answer_ids = np.array([self.runtime.tokenizer.encode(a, False)[0] for a in self._prompt.answers])
        if set(self._answer_ids[: self._prompt.positive_count]) & set(self._answer_ids[self._prompt.positive_count :]):
            problem = f"the answers {', '.join(self._prompt.answers)} start with the same token"
            raise KltsError(f"judge {files.name}: {problem}; choose another --judge-format")
        self.__name__ = f"{files.name}@{self.runtime.provenance['revision']} ({prompt_format}, by sentence)"

    def __call__(self, premise: str, hypothesis: str) -> float | None:
        return self.score_all([(premise, hypothesis)])[0]

    def score_all(self, pairs: Sequence[Pair]) -> list[float | None]:
        """Returns each pair's probability of entailment, or None if the vocabulary lacks too many of its characters."""
        prompts = [self._encode(*pair) for pair in pairs]
        scores = self.score_prompts(set(filter(None, prompts)))
        return [scores.get(ids) for ids in prompts]

    def score_prompts(self, prompts: set[tuple[int, ...]]) -> dict[tuple[int, ...], float]:
        logits = score_first_tokens(self.runtime.model, self.runtime.params, self.planner, prompts, self._answer_ids)
        weights = {ids: np.exp(row.astype(float) - row.max()) for ids, row in logits.items()}
        return {ids: float(row[: self._prompt.positive_count].sum() / row.sum()) for ids, row in weights.items()}

    def can_read(self, text: str) -> bool:
        return self._tokenize(text).unknown_fraction < MAX_UNKNOWN_IN_RESPONSE

    def validate_response(self, response: str) -> None:
        if (token_count := self._tokenize(response).token_count) > MAX_RESPONSE_TOKENS:
            raise KltsError(f"has {token_count:,} tokens; the judge takes at most {MAX_RESPONSE_TOKENS:,}")

    def _encode(self, premise_text: str, hypothesis_text: str) -> tuple[int, ...]:
        """Returns no tokens for a pair that the judge cannot read."""
        premise, hypothesis = self._tokenize(premise_text), self._tokenize(hypothesis_text)
        if hypothesis.unknown_fraction >= MAX_UNKNOWN_IN_RESPONSE or premise.unknown_fraction >= MAX_UNKNOWN_IN_SOURCE:
            return ()
        texts = premise.get_text(MAX_RESPONSE_TOKENS), hypothesis.get_text(MAX_RESPONSE_TOKENS)
        text = self._prompt.text.format(*texts)
        if self._chat_format:
            text = self._chat_format.format_prompt([Turn("user", text)])
        return tuple(self.runtime.tokenizer.encode(text, add_special_tokens=not self._chat_format))

    def _tokenize(self, text: str) -> TokenizedText:
        return TokenizedText(text, self.runtime.tokenizer, len(text))


def find_judge(
    judge: str | Path | Judge | None = None, prompt_format: str | None = None, loaded: ModelRuntime | None = None
) -> Judge:
    """Returns a function as it is, imports `module:function`, or loads a model, unless that is `loaded`."""
    if callable(judge):
        return judge
    if judge is None or ":" not in str(judge) or Path(judge).exists():
        name = str(judge or DEFAULT_MODEL)
        return ModelJudge(loaded if loaded and loaded.files.name == name else name, prompt_format)
    try:
        function = pkgutil.resolve_name(str(judge))
    except (ImportError, AttributeError, ValueError) as error:
        raise KltsError(f"judge {judge}: {get_first_line(error)}") from error
    if not callable(function):
        raise KltsError(f"judge {judge}: not a function")
    return function
