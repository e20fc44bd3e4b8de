"""Self-contained HTML, with no script. All text is escaped."""

import itertools
from collections.abc import Iterable
from typing import Any

import jinja2

from klts.storage.record_log import Record
from klts.views import samples as view

MAX_SAMPLES = 2000  # on one page

_JINJA = jinja2.Environment(loader=jinja2.PackageLoader("klts.views", "."), autoescape=True)
_JINJA.globals["view"] = view


def render_samples(records: Iterable[Record], template: str = "page") -> str:
    """Returns a whole page or, with the template `samples`, a fragment for a notebook."""
    remaining = iter(records)
    examples = view.group_by_example(itertools.islice(remaining, MAX_SAMPLES))
    return render_template(template, title="klts samples", examples=examples, omitted_count=sum(1 for _ in remaining))


def render_template(name: str, **values: Any) -> str:
    return _JINJA.get_template(f"{name}.jinja").render(**values)
