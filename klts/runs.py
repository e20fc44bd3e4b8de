"""A run of every example at every setting, stored in a JSON Lines file from which it resumes."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from klts import migrations
from klts.config import Options, Setting
from klts.errors import KltsError
from klts.outputs import Sample, get_passthrough_fields
from klts.sampler import Sampler
from klts.storage.files import OVERWRITE_ADVICE
from klts.storage.journal import Journal
from klts.storage.manifests import StoredSettings, diff_settings
from klts.storage.record_log import ExpectedRecord, Record, RecordLog
from klts.text.examples import Example
from klts.text.fields import rename_conflicting_fields


class StoredRun:
    """The caller holds the lock on `path`, and appends each window's records to `log`.

    Args:
      examples: iterated several times.
      added_fields: the names that the caller merges into each sample's record.
    """

    def __init__(
        self,
        path: Path,
        sampler: Sampler,
        examples: Iterable[Example],
        settings: Sequence[Setting],
        options: Options,
        added_fields: Collection[str] = (),
    ) -> None:
        self.log, self.options, self.done_count = RecordLog(path), sampler.resolve_judge(options), 0
        self._sampler, self._examples, self._settings, self._added_fields = sampler, examples, settings, added_fields
        self._method_change = ""

    def resume(self) -> None:
        """Sets `done_count`, and any default in `options` that the stored run had. Refuses another run's file."""
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, StopIteration):  # `verify` reports it
            stored = next(self.log.iter_records())["settings"]
            self.options = migrations.apply_stored_defaults(self.options, stored, self._sampler.model)
        expected = self._iter_expected_records()
        self.done_count = self.log.verify(expected)
        if self._method_change and next(expected, None):
            raise KltsError(f"{self.log.path}: {self._method_change}; finish it with that release, {OVERWRITE_ADVICE}")

    def generate_windows(self, progress: Callable[[int], None]) -> Iterator[list[Sample]]:
        """Yields the remaining samples in order. Each is journalled as it finishes, so a kill loses few."""
        self.log.truncate_partial_line()
        journal = Journal(self.log.path)
        arguments = self._examples, self._settings, self.options
        for window in self._sampler.generate_windows(
            *arguments, done=self.done_count, progress=progress, journal=journal
        ):
            yield window
            journal.delete()
        journal.delete()

    def _iter_expected_records(self) -> Iterator[ExpectedRecord]:
        builder = self._sampler.requests.create_prompt_builder(self.options)
        get_metadata = functools.cache(self._sampler.requests.get_run_metadata)
        for example in self._examples:
            for setting in self._settings:
                metadata = get_metadata(builder.get_template(example), setting, self.options)
                fields = rename_conflicting_fields(get_passthrough_fields(example, metadata), self._added_fields)
                diff = functools.partial(self._diff_settings, example, metadata, builder.style == "chat")
                for index in range(self.options.num_samples):
                    yield ExpectedRecord(fields | {"sample": index}, diff)

    def _diff_settings(self, example: Example, expected: StoredSettings, is_chat: bool, record: Record) -> str:
        stored = record["settings"]
        self._method_change = self._method_change or migrations.find_method_change(stored, example, is_chat)
        migrate = functools.partial(migrations.migrate_settings, model=self._sampler.model)
        return diff_settings(migrations.migrate_template(stored, expected, example), expected, migrate)
