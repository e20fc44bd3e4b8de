"""The engine: each step schedules, runs the model, and processes the outputs."""

from collections.abc import Hashable

from klts.decoding.guides import apply_row_guides, get_guide_properties
from klts.engine.model_runner import ModelRunner
from klts.engine.output_processor import OutputProcessor
from klts.engine.pages import PagedPrompt
from klts.engine.scheduler import Scheduler
from klts.engine.sequence import Sequence, SequenceGroup


class Engine:
    """Requests can be added and aborted between steps. One thread at a time may use it."""

    def __init__(self, scheduler: Scheduler, runner: ModelRunner, output_processor: OutputProcessor) -> None:
        self.scheduler, self.runner, self.output_processor = scheduler, runner, output_processor

    def add_request(
        self, request_id: Hashable, sequences: list[Sequence], earlier_rounds: list[Sequence] | None = None
    ) -> None:
        """Queues `sequences`, which have one prompt and may differ in their settings.

        With `earlier_rounds`, the finished sequences of a request that comes in rounds, the prefill is kept for
        further sequences until the request is aborted.
        """
        by_guide: dict = {}
        for sequence in sequences:
            by_guide.setdefault(sequence.setting.resolve_guide(), []).append(sequence)
        model, prompt, siblings = self.runner.model, sequences[0].prompt, [*(earlier_rounds or ()), *sequences]
        for guide, members in by_guide.items():
            streams = [prompt.ids, prompt.ids_without_source][: get_guide_properties(guide).stream_count]
            if self.scheduler.planner.merges_guides:  # equal streams share their pages
                guide, streams = apply_row_guides, [streams[0], streams[-1]]
            prefill_ids, first_tokens = zip(*map(model.split_prompt, streams), strict=True)
            prompts = [PagedPrompt.create(tuple(ids), not model.is_encoder_decoder) for ids in prefill_ids]
            group = SequenceGroup(request_id, guide, prompts, list(first_tokens), members, siblings)
            self.scheduler.add(group, retain_prompts=earlier_rounds is not None)

    def abort(self, request_id: Hashable) -> None:
        """Removes a waiting or running request, and frees its slots and any retained prompts."""
        self.scheduler.abort(request_id)

    def step(self) -> list[Sequence]:
        """Returns the sequences that advanced. Those with a `finish_reason` are finished."""
        outputs = self.runner.run(self.scheduler.schedule())
        sequences = [self.output_processor.process(output) for output in outputs]
        self.scheduler.free_finished_slots()
        return sequences

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.batches)
