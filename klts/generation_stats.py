"""Totals over a run's output records: the effect of guidance, and what was truncated or failed."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self


@dataclasses.dataclass
class GenerationStats:
    sample_count: int = 0
    token_count: int = 0
    temperature_sum: float = 0.0
    cooled_token_count: int = 0  # below half the base temperature
    truncated_prompt_count: int = 0
    cut_off_count: int = 0
    failed_count: int = 0
    rejected_count: int = 0

    @classmethod
    def from_records(cls, records: Iterable[dict[str, Any]]) -> Self:
        stats = cls()
        for record in records:
            temperatures, base = record["temperature"], record["settings"]["temperature"]
            if record["settings"].get("select"):
                base = record["candidate"]["temperature"]
                stats.rejected_count += not record["accepted"]
            stats.sample_count += 1
            stats.token_count += len(temperatures)
            stats.temperature_sum += sum(temperatures)
            stats.cooled_token_count += sum(temperature < base / 2 for temperature in temperatures)
            stats.truncated_prompt_count += bool(record["source_tokens_dropped"] or record["history_turns_dropped"])
            stats.cut_off_count += record["finish_reason"] == "length"
            stats.failed_count += record["finish_reason"] == "error"
        return stats

    def format_notices(self) -> list[str]:
        """Returns a line for each kind of problem that occurred."""
        problems = [
            (self.truncated_prompt_count, TRUNCATION_NOTICE),
            (self.cut_off_count, "reached --max-new-tokens, and may be cut off (finish_reason length)"),
            (self.failed_count, "failed on NaN logits (finish_reason error)"),
            (self.rejected_count, "did not pass selection (accepted false)"),
        ]
        return [f"{format_count(count, 'sample')} {problem}" for count, problem in problems if count]

    def format_summary(self, noun: str = "sample") -> str:
        token_count = max(self.token_count, 1)
        cooled = f"{self.cooled_token_count / token_count:.0%} of tokens cooled to under half the base temperature"
        mean = f"mean temperature {self.temperature_sum / token_count:.2f}"
        return f"{format_count(self.sample_count, noun)}, {mean}, {cooled}"


TRUNCATION_NOTICE = "saw a trimmed source or history (see --max-input-tokens)"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
