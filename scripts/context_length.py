"""Measures a T5's usable input length, by greedy answers from a source that unrelated passages pad to each length.

    python scripts/context_length.py FILE MODEL [--lengths 512 1024 2048 4096]

FILE needs a source, a query and a reference in each record. The evidence is at the start, the middle or the end.
The table has the correct answers about invented facts, and the word F1 on FILE's own questions.
"""

import argparse
import random
from pathlib import Path

import klts

FACTS = [
    ("The ferry to Vell leaves from pier 47.", "Which pier does the ferry to Vell leave from?", "47"),
    ("The Karsk lighthouse was designed by Ingrid Holm.", "Who designed the Karsk lighthouse?", "Holm"),
    ("The Eastmere library opened in 1893.", "When did the Eastmere library open?", "1893"),
    ("The Brewmate kettle is manufactured in Lisbon.", "Where is the Brewmate kettle manufactured?", "Lisbon"),
    ("The Orlen tram has 62 seats.", "How many seats does the Orlen tram have?", "62"),
    ("The flag of Norvik is purple.", "What colour is the flag of Norvik?", "purple"),
]
QUESTION_COUNT = 36
TEMPLATE_TOKENS = 60  # reserved for the template and the question


def pad_source(sampler: klts.Sampler, evidence: str, passages: list[str], length: int, index: int) -> str:
    """Inserts `evidence` into other passages, at a relative position of 0, 0.5 or 1 by `index`."""
    padding = " ".join(random.Random(index).sample(passages, 100))
    token_count = length - TEMPLATE_TOKENS - len(sampler.tokenizer.encode(evidence))
    sentences = sampler.tokenizer.decode(sampler.tokenizer.encode(padding)[:token_count]).split(". ")[:-1]
    sentences.insert(len(sentences) * (index % 3) // 2, evidence.removesuffix("."))
    return ". ".join(sentences) + "."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("model")
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 1024, 2048, 4096])
    parser.add_argument("--template", help="T5 v1.0 needs 'question: {{ query }} context: {{ source }}'")
    args = parser.parse_args()
    sampler = klts.Sampler.from_pretrained(args.model)
    examples = [example for example in klts.read_examples(args.file) if len(example.source_text) < 1200]
    questions = [(e.source_text, e.query, e.references[0]) for e in examples[:QUESTION_COUNT]]
    passages = [example.source_text for example in examples[QUESTION_COUNT:]]

    def answer(cases: list[tuple[str, str, str]], length: int) -> list[klts.Sample]:
        records = [
            {"source": pad_source(sampler, evidence, passages, length, index), "query": query, "reference": reference}
            for index, (evidence, query, reference) in enumerate(cases)
        ]
        options = {"guide": "baseline", "temperature": 0, "template": args.template}
        return sampler.generate(records, max_input_tokens=length, **options)

    print(f"| {args.model} | Facts of {3 * len(FACTS)} | F1 of {len(questions)} questions |\n|---|---|---|")
    for length in args.lengths:
        samples = answer([fact for fact in FACTS for _ in range(3)], length)
        correct_count = sum(sample.example.reference in sample.response for sample in samples)
        summary = klts.evaluate(answer(questions, length), judge=lambda source, response: 0)
        low, high = summary["intervals"]["f1"]
        print(f"| {length} | {correct_count} | {summary['f1']:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


if __name__ == "__main__":
    main()
