"""Replays a training step from a CUDA graph, which saves the host's work of launching it."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb.nn import is_builtin
from fastsb.training._likelihood import Likelihood

Step = Callable[[Tensor, Tensor, Tensor], Tensor]  # from x, y and the learning rate to the loss

_WARM_UPS = 2  # the first compiles and checks the kernels, and the second shows any wait
_SYNC_WARNING = "called a synchronizing CUDA operation"


def runs_no_user_code(root: nn.Module) -> bool:
    """A replay skips Python, so a forward pass or hook that we do not know might go stale."""
    hooked = any(map(_compat.has_gradient_hooks, root.parameters()))
    own_loss = any(
        isinstance(module, Likelihood) and not type(module).__module__.startswith("fastsb.")
        for module in root.modules()
    )
    return not (hooked or own_loss) and all(map(is_builtin, root.modules()))


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    x: Tensor
    y: Tensor
    loss: Tensor


class CudaGraphRunner:
    """Calls `step`. Each shape of batch is run twice as it is, and captured the third time.

    Unless `required`, a step that waits for the GPU is never captured. The loss that a replay
    returns is overwritten by the next.
    """

    def __init__(self, step: Step, generator: torch.Generator, *, required: bool) -> None:
        self._generator, device = generator, generator.device
        self._step, self._required, self._synchronises = step, required, False
        self._lr = torch.zeros((), dtype=torch.float32, device=device)
        self._stream = torch.cuda.Stream(device)
        self._warm_ups: dict[torch.Size, int] = {}
        self.captures: dict[torch.Size, _Capture] = {}

    def __call__(self, x: Tensor, y: Tensor, lr: float) -> Tensor:
        self._lr.fill_(lr)
        if (capture := self.captures.get(x.shape)) is None:
            if self._synchronises:
                return self._step(x, y, self._lr)
            self._warm_ups[x.shape] = count = self._warm_ups.get(x.shape, 0) + 1
            if count <= _WARM_UPS:
                return self._warm_up(x, y, note_syncs=count == _WARM_UPS and not self._required)
            capture = self.captures[x.shape] = self._capture(x.clone(), y.clone())
        _compat.foreach_copy([capture.x, capture.y], [x, y])
        capture.graph.replay()
        return capture.loss

    def _warm_up(self, x: Tensor, y: Tensor, note_syncs: bool) -> Tensor:
        """A real step on the capture's stream, so that libraries set up their state for it."""
        outer = torch.cuda.current_stream(x.device)
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            loss = self._step_noting_syncs(x, y) if note_syncs else self._step(x, y, self._lr)
        outer.wait_stream(self._stream)
        return loss

    def _step_noting_syncs(self, x: Tensor, y: Tensor) -> Tensor:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                loss = self._step(x, y, self._lr)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._synchronises = any(_SYNC_WARNING in str(warning.message) for warning in caught)
        return loss

    def _capture(self, x: Tensor, y: Tensor) -> _Capture:
        # Graphs share their memory, as none leaves anything in it that outlives the next step.
        pool = next((capture.graph.pool() for capture in self.captures.values()), None)
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self._generator)  # so that each replay draws afresh
        try:
            with (
                torch.cuda.device(x.device),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                loss = self._step(x, y, self._lr)
        except RuntimeError as error:
            error.add_note("fastsb could not capture the step; pass cuda_graph=False to fit")
            raise
        return _Capture(graph, x, y, loss)
