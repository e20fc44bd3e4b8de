"""Validates a stored record of any origin for the views."""

from klts.config import Setting
from klts.storage.manifests import check_format
from klts.storage.record_log import Record
from klts.text.examples import Example
from klts.views import samples as view
from klts.views.labels import format_setting

_TOKEN_FIELD_TYPES = {"tokens": str, "kl": int | float | None, "temperature": int | float, "rank": int}


def as_viewable(example: Example) -> Record:
    """Returns the record with `settings`, and without per-token lists unless it has them all."""
    record, settings = example.record(), example.extra.get("settings")
    if not isinstance(record.get("response"), str):
        raise example.make_error("response", "must be text" if "response" in record else "is missing")
    if not isinstance(settings, dict) or not Setting().record().keys() <= settings.keys():  # another system's
        settings = Setting(guide="baseline", top_p=1).record() | {"guide": "responses", "sigma": "inf"}
    check_format(settings)
    record |= {"settings": settings}
    if not all(isinstance(record.get(name), list) for name in _TOKEN_FIELD_TYPES):
        record.pop("tokens", None)
    for name, kind in _TOKEN_FIELD_TYPES.items() if "tokens" in record else ():
        if len(record[name]) != len(record["tokens"]) or not all(isinstance(value, kind) for value in record[name]):  # type: ignore[arg-type]
            raise example.make_error(name, "must be a list with a value for each token")
    try:
        _ = format_setting(settings), list(view.iter_tokens(record)), view.format_verdict(record)
        view.format_citations(record, 0)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise example.make_error("settings", f"does not fit the record's other fields ({error!r})") from error
    return record
