"""Reads a run's batches several at a time, and seeds each epoch as it comes to it."""

import itertools

import torch

from fastsb.training._run import Run
from fastsb.training._sources import Batches, Epoch, EpochReader, Source


def _joined(parts: list[Batches]) -> Batches:
    if len(parts) == 1:
        return parts[0]
    x, y, rows, sizes, weights = zip(*parts, strict=True)
    counts = [*itertools.chain(*sizes)], [*itertools.chain(*weights)]
    return Batches(x[0], y[0], torch.cat(rows), *counts)


class Feed:
    """Goes through the batches of all epochs, from the point that the run has reached."""

    def __init__(self, run: Run, source: Source) -> None:
        self._run, self._source = run, source
        self._held_out_steps = run.course.held_out_steps if run.course else 0
        self._epoch, self._steps_read = len(run.history.loss), run.progress.steps
        self._reader: EpochReader | None = None

    def _start_epoch(self, is_within_block: bool) -> EpochReader:
        run, epoch = self._run, self._epoch
        run.generators.seed(run.seed, epoch, for_user_code=not is_within_block)
        holding_out = max(self._held_out_steps - epoch * self._source.steps, 0)
        reader = self._source.read_epoch(Epoch(epoch, run.generators.for_batches, holding_out))
        if skipped := self._steps_read:
            run.generators.load_state_dict(run.progress.generator_states)
            while skipped:
                skipped -= len(reader.read(skipped).sizes)
        return reader

    def end_epoch(self) -> None:
        """End the epoch, once all its batches are read. `read` does this itself within a block."""
        assert self._reader is not None
        self._reader.finish()
        self._epoch, self._steps_read, self._reader = self._epoch + 1, 0, None

    def read(self, most: int) -> tuple[Batches, list[object]]:
        """Return from one to `most` batches, and the random numbers that the run's step draws."""
        run, source = self._run, self._source
        parts, draws = list[Batches](), list[object]()
        while most:
            if self._steps_read == source.steps:
                self.end_epoch()
            self._reader = self._reader or self._start_epoch(
                source.spans_epochs and most > source.steps
            )
            parts.append(batches := self._reader.read(min(most, source.steps - self._steps_read)))
            if source.reader is not None:
                run.keep_step_current(source.example)  # The loader's code has just run.
            if run.replicas.size > 1:
                # Each process draws its own structures. With a seed for each step, the first
                # process can save the run without asking the others for their generators.
                run.generators.seed(run.seed, self._epoch, run.replicas.rank, self._steps_read)
            draws.append(run.step_for(batches.sizes).draw(batches.sizes))
            most = most - len(batches.sizes) if source.spans_epochs else 0
            self._steps_read += len(batches.sizes)
        return _joined(parts), draws
