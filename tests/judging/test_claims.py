import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import klts
from klts.judging.claims import extract_claims, find_first_invention
from klts.judging.evidence import MAX_EVIDENCE_CHARACTERS, SourceIndex
from klts.judging.relevance import assess_relevance
from klts.judging.verdicts import Response, ResponseScorer
from klts.text.sentences import find_last_sentence_end, is_fragment, split_sentences

FILLER = "The weather in the valley stayed mild all week. " * 70
PASSAGES = [
    {"id": "kb-1", "title": "Pets", "text": "Dogs travel on deck 5. The fee is 18 euros. Cats travel free."},
    {"id": 7, "text": FILLER},
    "😀 The ferry to Vell leaves at seven.",
]


class RecordingJudge:
    """Scores 0.1 if the hypothesis has "invented", and else 0.9."""

    scores_sentences = True

    def __init__(self, penalizes_new_terms=False):
        self.pairs, self.penalizes_new_terms = [], penalizes_new_terms

    def __call__(self, premise, hypothesis):
        self.pairs.append((premise, hypothesis))
        return 0.1 if "invented" in hypothesis else 0.9


def make_response(text, query=None):
    return Response(klts.Example(source=PASSAGES, query=query), text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Li paid $3.50. He left.", ["Dr. Li paid $3.50.", "He left."]),
        ("Steps:\n- Boil it\n- Rinse it\n\n...", ["Steps:", "Boil it", "Rinse it"]),
        ("A line that was\r\nwrapped. Another.", ["A line that was\r\nwrapped.", "Another."]),
        ("他来了。她走了。", ["他来了。", "她走了。"]),
    ],
)
def test_sentences(text, expected):
    assert [text[start:end] for start, end in split_sentences(text)] == expected


@given(st.text(st.sampled_from([*'ab A.?"()\n\r\té😀。']), max_size=60))
def test_sentences_are_ordered_and_hold_every_letter(text):
    spans = split_sentences(text)
    offsets = [offset for span in spans for offset in span]
    assert offsets == sorted(offsets)
    assert [c for start, end in spans for c in text[start:end] if c.isalnum()] == [c for c in text if c.isalnum()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [('He said "Go." We went. Then', 'He said "Go." We went.'), ("Steps:\n1. Boil", ""), ("We", "")],
)
def test_whole_sentences_of_a_cut_off_text(text, expected):
    assert text[: find_last_sentence_end(text)] == expected


def test_evidence_combines_distant_passages_with_their_titles():
    [claim] = extract_claims(*make_response("Dogs pay 18 euros on the ferry to Vell."))
    premise = claim.build_pair()[0]
    assert premise.startswith("Pets: Dogs travel on deck 5. The fee is 18 euros.")
    assert premise.endswith("The ferry to Vell leaves at seven.") and len(premise) < 1.1 * MAX_EVIDENCE_CHARACTERS


@pytest.mark.parametrize("separator", [" ", ""])
def test_evidence_is_bounded_without_punctuation(separator):
    source = separator.join(["word"] * 2000) + " needle " + separator.join(["word"] * 2000)
    evidence = SourceIndex((("", source),)).select_evidence("needle")
    assert "needle" in evidence and len(evidence) <= MAX_EVIDENCE_CHARACTERS + 2


@pytest.mark.parametrize(
    ("query", "text", "expected"),
    [
        ("Hello. How much is wifi?", "18 euros", "Q: How much is wifi? A: 18 euros"),
        ("Is wifi free?", "It is free on every deck.", "Q: Is wifi free? A: It is free on every deck."),
        ("Do you take dogs?", "Yes.", "Q: Do you take dogs? A: Yes."),
        ("How much is wifi?", "1. Wifi costs 18 euros on every deck.", "Wifi costs 18 euros on every deck."),
        ("How much is wifi?", "Cats travel free.", "Cats travel free."),
        ("I love dogs.", "They travel on deck 5.", "They travel on deck 5."),
    ],
)
def test_a_phrase_or_a_pronoun_gets_its_question(query, text, expected):
    assert [claim.build_pair()[1] for claim in extract_claims(*make_response(text, query))] == [expected]


def test_one_invented_sentence_fails_the_response_and_ends_its_judging():
    judge, response = RecordingJudge(), make_response("Dogs travel. This is invented. Cats travel.")
    scorer = ResponseScorer(judge)
    assert (scorer.score_responses([response], minimum=0.5), len(judge.pairs)) == ([0.1], 1)
    assert (scorer.score_responses([response]), len(judge.pairs)) == ([0.1], 3)


@pytest.mark.parametrize(
    ("text", "nats"),
    [
        ("Dogs travel.", 0),
        ("Dogs travel gladly.", 0.5),
        ("Dogs travel to Oslo.", 2),
        ("Dogs travel on deck 6.", 4),
        ("The ferry of Vell Dogs.", 2.5),
    ],
)
def test_terms_that_the_source_lacks_lower_the_odds(text, nats):
    odds = 9 * math.exp(-nats)
    scores = ResponseScorer(RecordingJudge(True)).score_responses([make_response(text)])
    assert scores == [pytest.approx(odds / (odds + 1))]


def test_a_verbatim_sentence_or_an_invented_number_needs_no_model():
    judge, responses = RecordingJudge(True), [make_response("the fee is 18 euros"), make_response("The fee is 19.")]
    assert (ResponseScorer(judge).score_responses(responses, minimum=0.5), judge.pairs) == ([1, 0], [])


def test_citations():
    response = make_response("The ferry leaves at seven. This is invented.  Dogs on deck 5 pay a fee of 18 euros.")
    [fields] = ResponseScorer(RecordingJudge()).build_fields([response], cite=True)
    assert fields == {
        "attribution": 0.1,
        "sentences": [
            {"start": 0, "end": 26, "attribution": 0.9, "citation": {"passage": 2, "id": None, "start": 0, "end": 36}},
            {"start": 27, "end": 44, "attribution": 0.1, "citation": None},
            {
                "start": 46,
                "end": 83,
                "attribution": 0.9,
                "citation": {"passage": 0, "id": "kb-1", "start": 0, "end": 43},
            },
        ],
    }


def test_a_response_that_disagrees_with_the_others_or_echoes_the_question_is_off_topic():
    responses = [
        "Third largest.",
        "It is the third largest.",
        "Third largest in the Caribbean.",
        "Population 11 million",
    ]
    responses += ["So where does Haiti rank by size?", "By size, Haiti follows Cuba."]
    relevances = assess_relevance("Where does Haiti rank by size?", responses)
    assert [r.is_on_topic for r in relevances] == [True, True, True, False, False, True]
    # Dice coefficients 1 and 4/5 among five others, and two terms.
    assert relevances[0].priority == pytest.approx(1.8 / 5 + 0.4 * math.log(2))


def test_echoes_of_a_remark_do_not_outvote_a_reply():
    remark = "I liked the film. I wish there was a game!"
    responses = [remark, "I liked the film. It was long.", "I wish there was a game.", "Konami released one in 2010."]
    assert [r.is_on_topic for r in assess_relevance(remark, responses)] == [False, False, False, True]


@pytest.mark.parametrize(
    ("response", "invented"),
    [("Surely it goes to Vell.", ""), ("It goes to Oslo at 9.", "Oslo at 9."), ("Dogs pay 18. Cats pay 9.", "9.")],
)
def test_the_first_invention_is_a_name_or_a_number_that_the_source_lacks(response, invented):
    assert response[find_first_invention(klts.Example(source=PASSAGES), response) :] == invented


@pytest.mark.parametrize(
    ("question", "response"),
    [
        ("Does the ferry leave on Monday or Tuesday?", "Tuesday"),
        ("Refunds take five days. Is that right?", "Yes. Refunds take five days."),
        ("こんにちは。返金は何日ですか？", "こんにちは。返金には5日かかります。"),
    ],
)
def test_an_answer_may_use_the_words_of_its_question(question, response):
    assert assess_relevance(question, [response] * 4 + ["At noon."] * 2)[0].is_on_topic


def test_fragments_by_their_punctuation():
    fragments = [", was coined in 1860", "It has three parts:", "An area of 42 miles ( 109 km"]
    complete = ["SELECT * FROM users;", "Sorry, it is sold out :(", "The range is (0, 1].", "1) Call f(g(x))."]
    assert list(filter(is_fragment, fragments + complete)) == fragments
