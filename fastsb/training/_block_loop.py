"""The training loop. It cuts a run into blocks of steps, each of which ends at the next event."""

import time
from collections.abc import Sequence
from contextlib import nullcontext

from fastsb.nn import start_training
from fastsb.training._batch_norm import running_statistics, start_running_statistics
from fastsb.training._checkpoint import Checkpointer
from fastsb.training._feed import Feed
from fastsb.training._run import Run
from fastsb.training._sources import Source
from fastsb.training._steps import Block, Losses
from fastsb.training._validation import Validation

_BLOCK_SECONDS = 0.1  # Ctrl-C and the progress bar wait for the end of a block.
_MAX_GROWTH = 6


class _Pace:
    """Knows how fast the recent blocks went."""

    def __init__(self) -> None:
        self._steps, self._seconds = 0.0, 1e-9

    def add(self, steps: int, seconds: float) -> None:
        self._steps, self._seconds = self._steps / 2 + steps, self._seconds / 2 + seconds + 1e-9

    def steps_in(self, seconds: float) -> int:
        """Return how many steps fit into this time.

        A step's time follows the depths that it draws, so the pace of a few steps is trusted for
        only a few more.
        """
        return max(int(self._steps * min(seconds / self._seconds, _MAX_GROWTH)), 1)


class Loop:
    def __init__(
        self, run: Run, source: Source, validation: Validation | None, checkpointer: Checkpointer
    ) -> None:
        self.run, self._source, self._feed = run, source, Feed(run, source)
        self._validation, self._checkpointer = validation, checkpointer
        self._pace = _Pace()
        self._shared_buffers = [b for module in run.annealing.scheduled for b in module.buffers()]

    def _steps_to_next_event(self) -> int:
        run, step = self.run, self.run.usual_step
        # Processes would not agree on the time, and so on where a block ends.
        if run.replicas.size > 1 or (self._source.reader and not step.runs_ahead):
            return 1
        spans_epochs = step.runs_ahead and not self._validation
        epochs = run.settings.epochs - len(run.history.loss) if spans_epochs else 1
        limits = [
            step.most_steps,
            epochs * self._source.steps - run.progress.steps,
            self._pace.steps_in(min(_BLOCK_SECONDS, self._checkpointer.seconds_until_due())),
        ]
        if run.course and run.course.holds_out:
            limits.append(run.course.steps_to_next_event())
        return min(limits)

    def _next_block(self) -> tuple[Block, Sequence[int]]:
        """Return the block, and the weight of each of its steps in their epoch's loss."""
        run, steps, epochs = self.run, self._source.steps, self.run.settings.epochs
        (x, y, rows, sizes, weights), draws = self._feed.read(self._steps_to_next_event())
        first = len(run.history.loss) * steps + run.progress.steps
        numbers = range(first, first + len(sizes))
        progress = [(step // steps + step % steps / steps) / epochs for step in numbers]
        schedules = run.learning_rates(progress), run.kl_weights(progress), progress
        return Block(x, y, rows, sizes, *schedules, draws), weights

    def _add_losses(self, losses: Losses, weights: Sequence[int]) -> None:
        """Record every epoch that ends within the block, but not one that ends with it."""
        run, steps = self.run, self._source.steps
        for step, loss in enumerate(losses.totals):
            if run.progress.steps == steps:
                run.record(None)
            sums = run.progress
            sums.loss_sum = sums.loss_sum + loss * weights[step]
            sums.steps, sums.weight_sum = sums.steps + 1, sums.weight_sum + weights[step]
            if losses.winner_kls:
                sums.winner_kl_sum = losses.winner_kls[step] + sums.winner_kl_sum

    def _end_epoch(self) -> None:
        run, validation, score = self.run, self._validation, None
        self._feed.end_epoch()
        run.replicas.broadcast(run.model.buffers())
        with nullcontext() if validation is None else run.as_it_would_end():
            if validation is not None:
                score = validation.score(run.model, run.likelihood, run.seed, run.replicas)
            run.record(score)
        self._checkpointer.end_epoch()

    def advance(self) -> None:
        """Take one block of steps, and attend to the event at its end."""
        if self._source.reader is None:
            self.run.keep_step_current(self._source.example)
        run, start = self.run, time.perf_counter()
        block, weights = self._next_block()
        losses = run.step(block)
        self._pace.add(len(weights), time.perf_counter() - start)
        self._add_losses(losses, weights)
        run.check_losses(losses)
        run.replicas.broadcast(self._shared_buffers)
        if run.course and run.course.holds_out:
            run.course.advance(len(weights))
            if run.course.stand_ins and not run.course.holds_out:
                run.choose_step(self._source.example)  # The stand-ins have done their work.
        if run.progress.steps == self._source.steps:
            self._end_epoch()
        else:
            self._checkpointer.save_if_due()


def train(
    run: Run,
    source: Source,
    validation: Validation | None,
    checkpointer: Checkpointer,
    progress: bool | str | None,
) -> None:
    from tqdm import tqdm

    hidden = True if run.replicas.rank else None if progress is None else not progress
    label, history = progress if isinstance(progress, str) else None, run.history
    start_training(run.model)
    start_running_statistics([m for m in run.fixed_norms if m.training], run.model, source)
    run.replicas.broadcast(b for norm in run.fixed_norms for b in norm.buffers())
    epochs, shown = run.settings.epochs, len(history.loss)
    with (
        tqdm(desc=label, total=epochs, initial=shown, unit="epoch", disable=hidden) as bar,
        running_statistics(run.fixed_norms),
    ):
        if run.course:
            run.course.start()
        run.choose_step(source.example)
        loop, is_done = Loop(run, source, validation, checkpointer), run.done
        while not is_done:
            loop.advance()
            if new_epochs := len(history.loss) - shown:
                note = f", validation {history.validation_loss[-1]:.3f}" if validation else ""
                bar.set_postfix_str(f"loss {history.loss[-1]:.3f}{note}", refresh=False)
                bar.update(new_epochs)
                shown, is_done = shown + new_epochs, run.done
    run.check_weights()
