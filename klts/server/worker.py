"""The one thread that steps the engine, and the jobs that the request handlers give it."""

import dataclasses
import logging
import queue
import threading
import traceback
from collections.abc import Callable

from klts.engine.batch_planner import BatchPlanner
from klts.engine.engine import Engine
from klts.engine.sequence import Sequence
from klts.judging.verdicts import ResponseScorer
from klts.outputs import Sample
from klts.runtime import ModelRuntime
from klts.sampler import add_citations
from klts.selection.selector import Selector
from klts.server.protocol import ApiError

Event = Sample | ApiError | None  # None follows a job's last sample


@dataclasses.dataclass(eq=False)
class Job:
    sequences: list[Sequence]
    is_streaming: bool
    emit: Callable[[Event], object]  # called in the worker's thread
    selector: Selector | None = None


class EngineWorker:
    """`submit`, `abort` and `stop` may be called from any thread. The rest runs in `run`."""

    def __init__(self, runtime: ModelRuntime, planner: BatchPlanner) -> None:
        self._runtime, self._planner = runtime, planner
        self._commands: queue.SimpleQueue[tuple[Callable[[Engine, Job], None], Job] | None] = queue.SimpleQueue()
        self._jobs: list[Job] = []
        self.is_ready, self.is_stopped = threading.Event(), threading.Event()

    @property
    def job_count(self) -> int:
        return len(self._jobs)

    def submit(self, job: Job) -> None:
        self._commands.put((self._start_job, job))

    def abort(self, job: Job) -> None:
        """Does nothing for a job that has ended."""
        self._commands.put((self._remove_job, job))

    def stop(self) -> None:
        self.is_stopped.set()
        self._commands.put(None)

    def run(self, on_ready: Callable[[], None]) -> None:
        """Serves until `stop`. A failure of the engine, such as no memory, ends its jobs and starts a new one."""
        if not self.is_stopped.is_set():
            self.is_ready.set()
            on_ready()
        while not self.is_stopped.is_set():
            try:
                with self._runtime.create_engine(planner=self._planner) as engine:
                    while self._run_commands(engine):
                        self._step(engine)
            except Exception as error:
                failure = log_failure(error)
                while self._jobs:
                    self._jobs.pop().emit(failure)

    def _run_commands(self, engine: Engine) -> bool:
        """Waits while there is no job. Returns False once stopped."""
        while not self._jobs or not self._commands.empty():
            if not self._jobs and self._commands.empty():
                engine.step()  # frees the memory of the last batch
            if (command := self._commands.get()) is None:
                return False
            command[0](engine, command[1])
        return True

    def _start_job(self, engine: Engine, job: Job) -> None:
        self._jobs.append(job)
        for sequence in job.sequences:
            sequence.is_streaming = True  # so that the engine yields often, for requests that arrive or end
        if (first := job.sequences[0]).options.select:
            job.selector = Selector(engine, ResponseScorer(first.options.judge))
            job.selector.add(first)
        else:
            engine.add_request(first, job.sequences)

    def _remove_job(self, engine: Engine, job: Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            engine.abort(job.sequences[0])

    def _step(self, engine: Engine) -> None:
        advanced = set(engine.step())
        for job in list(self._jobs):
            try:
                events = self._collect_events(engine, job, advanced)
            except Exception as error:  # a judge's failure concerns one job
                events = [log_failure(error)]
            if events and not isinstance(events[-1], Sample):
                self._remove_job(engine, job)
            for event in events:
                job.emit(event)

    def _collect_events(self, engine: Engine, job: Job, advanced: set[Sequence]) -> list[Event]:
        options, build_sample = job.sequences[0].options, engine.output_processor.build_sample
        if any(sequence.finish_reason == "error" for sequence in job.sequences):
            return [ApiError(500, "the model gave NaN logits")]
        if job.selector:
            samples = [sample for _, group in job.selector.advance() for sample in group]
            is_finished = bool(samples)
        else:
            is_finished = all(sequence.finish_reason for sequence in job.sequences)
            is_partial = job.is_streaming and not options.cite
            samples = [build_sample(s) for s in job.sequences if (s in advanced if is_partial else is_finished)]
        if options.cite and samples:
            samples = add_citations(samples, ResponseScorer(options.judge))
        return [*samples, *[None] * is_finished]


def log_failure(error: BaseException) -> ApiError:
    """Logs the type and the stack, but not the message, which may quote a user's text."""
    frames = "; ".join(f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__))
    logging.getLogger("klts").error(f"{type(error).__name__} at {frames}")
    return ApiError(500, f"the server failed with {type(error).__name__}")
