"""Stored settings: comparing them with a new run's, and the manifest of a run directory."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from klts.errors import KltsError
from klts.storage.files import OVERWRITE_ADVICE, remove_staging_directory, write_json
from klts.version import FORMAT_VERSION, VERSION

StoredSettings = dict[str, Any]
# Maps (stored, expected) to the stored settings in the current format.
Migration = Callable[[StoredSettings, StoredSettings], StoredSettings]

VERSION_FIELDS = {"klts": VERSION, "format": FORMAT_VERSION}
_IGNORED_FIELDS = (*VERSION_FIELDS, "defaults")  # they do not affect a sample


def diff_settings(stored: StoredSettings, expected: StoredSettings, migrate: Migration) -> str:
    """Describes up to three differences between `stored` and `expected`. Returns "" if there are none."""
    check_format(stored)
    expected = json.loads(json.dumps(expected))
    stored = migrate(stored, expected)
    names = [n for n in expected | stored if n not in _IGNORED_FIELDS and stored.get(n) != expected.get(n)]
    return "; ".join(f"{name} was {stored.get(name)!r:.80}, is now {expected.get(name)!r:.80}" for name in names[:3])


def check_format(stored: StoredSettings) -> None:
    version = stored.get("format")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise KltsError(f"format {version} is from a newer klts; this one reads up to {FORMAT_VERSION}")


def init_run_directory(
    manifest: Path, settings: StoredSettings, owned_names: list[str], overwrite: bool, migrate: Migration
) -> None:
    """Writes `settings` to `manifest`, or verifies that it holds them. The caller holds the directory's lock.

    Args:
      owned_names: the files that the run writes beside `manifest`. No other file is touched.
      overwrite: deletes those files first.
    """
    directory = manifest.parent
    for path in [*(directory / name for name in owned_names), manifest]:
        remove_staging_directory(path)
        if overwrite:
            path.unlink(missing_ok=True)
    if manifest.exists():
        if changes := diff_settings(read_manifest(manifest), settings, migrate):
            raise KltsError(f"{directory} holds another run ({changes}); {OVERWRITE_ADVICE}")
        return
    for name in owned_names:
        if (directory / name).exists():
            raise KltsError(f"{directory / name} exists and is not from this run; {OVERWRITE_ADVICE}")
    write_json(manifest, settings | VERSION_FIELDS)


def read_manifest(path: Path) -> StoredSettings:
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise KltsError(f"{path} is damaged; {OVERWRITE_ADVICE}") from error
    check_format(stored)
    return stored
