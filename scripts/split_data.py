"""Prints the half of a JSON Lines file that choices are made on, or the half that figures are reported on.

python scripts/split_data.py xsum.jsonl report --source-words 50 200 > xsum-short.jsonl
"""

import argparse
import itertools
import math
import sys

import klts
from klts.storage.files import format_json_line

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("half", choices=["choose", "report"])
parser.add_argument("--source-words", nargs=2, type=int, default=[0, math.inf], metavar=("LEAST", "MOST"))
args = parser.parse_args()
for example in itertools.islice(klts.read_examples(args.file), args.half == "report", None, 2):
    if args.source_words[0] <= len(example.source_text.split()) <= args.source_words[1]:
        sys.stdout.buffer.write(format_json_line(example.record()).encode())
