"""Turns each sentence of a response into a premise and a hypothesis for a judge."""

from typing import NamedTuple

import regex

from klts.judging.evidence import SourceIndex, get_source_index
from klts.text.examples import Example
from klts.text.sentences import Span, get_content_words, get_last_sentence, get_terms, split_sentences
from klts.text.word_splitting import split_words

MAX_PHRASE_WORDS = 5
_MAX_QUESTION_CHARACTERS = 400
_LEADING_PRONOUN = regex.compile(r"\W*((yes|no)\W+)?(he|she|it|they|his|her|its|their)\b", regex.IGNORECASE)
_QUESTION_WORD = regex.compile(r"\b(who|whom|whose|what|when|where|which|why|how)\b", regex.IGNORECASE)
_SECOND_PERSON = regex.compile(r"\byour?\b", regex.IGNORECASE)
_NUMBER_OR_NAME = regex.compile(r"\b\d\w*|(?<=\s)\p{Lu}\w*")
_NAME_PAIR = regex.compile(r"(?<=\s)\p{Lu}\p{Ll}+ \p{Lu}\p{Ll}+")
# In nats of log-odds, for each term that the source lacks. An NLI model often overlooks a changed number or name.
_NUMBER_PENALTY, _NAME_PAIR_PENALTY, _NAME_PENALTY, _WORD_PENALTY = 4.0, 2.5, 2.0, 0.5


class Claim(NamedTuple):
    """One sentence of a response."""

    span: Span
    text: str
    context: str  # the question, if the sentence cannot be read without it
    source: SourceIndex

    @property
    def is_verbatim(self) -> bool:
        return not self.context and self.source.has_sentence(self.text)

    def build_pair(self) -> tuple[str, str]:
        hypothesis = f"Q: {self.context} A: {self.text}" if self.context else self.text
        return self.source.select_evidence(self.text, self.context), hypothesis

    def compute_term_penalty(self) -> float:
        """Returns the log-odds to subtract for the terms, and the two-word names, that are nowhere in the source."""
        names = get_terms(" ".join(word for word in self.text.split()[1:] if word[0].isupper()))
        new_terms = get_terms(self.text) - self.source.term_weights.keys()
        pairs = {tuple(get_content_words(pair)) for pair in _NAME_PAIR.findall(self.text, overlapped=True)}
        # A model that reads only a surname often invents a first name, or takes another person's.
        known_surnames = [pair for pair in pairs if len(pair) == 2 and not get_terms(pair[1]) & new_terms]
        new_pairs = [pair for pair in known_surnames if not self.source.has_neighbours(*pair)]
        return _NAME_PAIR_PENALTY * len(new_pairs) + sum(
            _NUMBER_PENALTY if term[0].isdigit() else _NAME_PENALTY if term in names else _WORD_PENALTY
            for term in new_terms
        )


def find_first_invention(example: Example, response: str) -> int:
    """Returns the offset of the first number or name that the source lacks, or else the length of `response`."""
    for claim in extract_claims(example, response):
        for match in _NUMBER_OR_NAME.finditer(claim.text):
            if get_terms(match[0]) - claim.source.term_weights.keys():
                return claim.span[0] + match.start()
    return len(response)


def get_question(example: Example) -> str:
    """Returns the end of the query or of the last user turn, or "" for a summary."""
    last_turn = next((turn.content for turn in example.turns[-1:] if turn.role == "user"), "")
    return (example.get_text("query").strip() or last_turn.strip())[-_MAX_QUESTION_CHARACTERS:]


def asks_for_fact(question: str) -> bool:
    """False for a remark or a personal question, which no source entails, so which cannot be a claim's context."""
    return bool(_QUESTION_WORD.search(question) or (question.endswith("?") and not _SECOND_PERSON.search(question)))


def extract_claims(example: Example, response: str) -> list[Claim]:
    source = get_source_index(tuple((passage.title, passage.text) for passage in example.evidence))
    question, claims = get_last_sentence(get_question(example)), []
    for start, end in split_sentences(response):
        text = response[start:end]
        is_phrase = len(split_words(text)) <= MAX_PHRASE_WORDS and not source.has_sentence(text)
        needs_context = asks_for_fact(question) and (is_phrase or _LEADING_PRONOUN.match(text))
        needs_context = needs_context or (question.endswith("?") and not get_terms(text))  # such as "Yes."
        claims.append(Claim((start, end), text, question if needs_context else "", source))
    return claims
