"""Groups samples by the setting that the user chose, and labels each group."""

import json
from collections.abc import Iterable

from klts.config import Setting
from klts.migrations import infer_defaults
from klts.storage.manifests import VERSION_FIELDS, StoredSettings

# They vary among the samples of one setting.
_NOT_PART_OF_A_SETTING = ("seed", "num_samples", "defaults", *VERSION_FIELDS)
_FILTERS = {"temperature": ("T0", 1), "top_k": ("top-k", 0), "top_p": ("top-p", 1), "min_p": ("min-p", 0)}
_GUIDE_PARAMETERS = ("alpha", "alpha_floor", "theta")
_IN_BASE_LABEL = ("guide", "sigma", *_FILTERS, *_GUIDE_PARAMETERS)


def identify_setting(settings: StoredSettings) -> str:
    """Returns a key that is equal for samples of one choice, even if their templates give them different sigmas."""
    excluded = [*_NOT_PART_OF_A_SETTING, *infer_defaults(settings)]
    return json.dumps({name: value for name, value in settings.items() if name not in excluded}, sort_keys=True)


def format_setting(settings: StoredSettings) -> str:
    """Returns the guide and the sampling parameters that are in effect, such as `guided, sigma 1.1, top-p 0.95`."""
    guide, sigma = settings["guide"], settings["sigma"]
    parts = ["baseline" if (guide, sigma) == ("kl", "inf") else "guided" if guide == "kl" else guide]
    parts += [f"sigma {sigma}"] * (sigma != "inf")
    parts += [f"{name} {settings[name]:g}" for name in _GUIDE_PARAMETERS if settings[name] != getattr(Setting, name)]
    parts += [f"{label} {settings[name]:g}" for name, (label, off) in _FILTERS.items() if settings[name] != off]
    return ", ".join(parts)


def label_settings(all_settings: Iterable[StoredSettings]) -> dict[str, str]:
    """Maps each `identify_setting` key to a distinct label, which names any other field in which the keys differ."""
    merged: dict[str, StoredSettings] = {}
    for settings in all_settings:
        first = merged.setdefault(identify_setting(settings), dict(settings))
        if first["sigma"] != settings["sigma"]:
            first["sigma"] = "by template"
    chosen = {key: json.loads(key) for key in merged}
    names = dict.fromkeys(name for values in chosen.values() for name in values if name not in _IN_BASE_LABEL)
    differing = [name for name in names if len({json.dumps(values.get(name)) for values in chosen.values()}) > 1]
    labels: dict[str, str] = {}
    for key, settings in merged.items():
        extras = [f"{name} {chosen[key][name]}" for name in differing if name in chosen[key]]
        label = ", ".join([format_setting(settings), *extras])
        labels[key] = f"{label} ({len(labels) + 1})" if label in labels.values() else label
    return labels
