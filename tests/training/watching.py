"""Lets a test see, or interrupt, the steps that `fit` takes."""

from contextlib import contextmanager
from unittest import mock

from fastsb.training import Run
from fastsb.training._block_loop import Loop


def in_blocks_of(steps):
    """Within the block, `fit` hands over at most so many steps at a time."""
    planned = Loop._steps_to_next_event
    return mock.patch.object(Loop, "_steps_to_next_event", lambda loop: min(planned(loop), steps))


@contextmanager
def before_each_step(function):
    """Call function(run, x, y) before each step."""
    take = Run.step

    def watched(run, block):
        function(run, *next(block.pairs()))
        return take(run, block)

    with in_blocks_of(1), mock.patch.object(Run, "step", watched):
        yield


def before_each_epoch(function):
    """Call function(run) before the first step of each epoch."""
    return before_each_step(lambda run, *_: run.progress.steps or function(run))


def interrupting_epoch(number):
    def interrupt(run):
        if len(run.history.loss) == number:
            raise KeyboardInterrupt

    return before_each_epoch(interrupt)
