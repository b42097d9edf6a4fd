"""Replays a training step from a CUDA graph, which saves the host's work of launching it."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb.nn._user_models import has_global_hooks

Step = Callable[[Tensor, Tensor, Tensor], Tensor]  # from x, y and the learning rate to the loss

_REHEARSALS = 2  # the first compiles and checks the kernels, and the second shows any wait
_WAIT_WARNING = "called a synchronizing CUDA operation"


def runs_no_user_code(root: nn.Module) -> bool:
    """A replay skips Python, so a forward pass or hook that we do not know might go stale."""
    if has_global_hooks():
        return False
    for module in root.modules():
        hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
        known = type(module).forward.__module__.startswith(("torch.nn.modules.", "fastsb."))
        if not known or any(hooks) or module._backward_pre_hooks or "forward" in vars(module):
            return False
    return not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in root.parameters())


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    x: Tensor
    y: Tensor
    loss: Tensor


class Replays:
    """Calls `step`. Each shape of batch is run twice as it is, and captured the third time.

    Unless `insist`, a step that waits for the GPU is never captured. The loss that a replay returns
    is overwritten by the next.
    """

    def __init__(self, step: Step, device: torch.device, insist: bool) -> None:
        self._step, self._insist, self._waits = step, insist, False
        self._lr = torch.zeros((), dtype=torch.float32, device=device)
        self._stream = torch.cuda.Stream(device)
        self._rehearsed: dict[torch.Size, int] = {}
        self.captures: dict[torch.Size, _Capture] = {}

    def __call__(self, x: Tensor, y: Tensor, lr: float) -> Tensor:
        self._lr.fill_(lr)
        if (capture := self.captures.get(x.shape)) is None:
            if self._waits:
                return self._step(x, y, self._lr)
            self._rehearsed[x.shape] = count = self._rehearsed.get(x.shape, 0) + 1
            if count <= _REHEARSALS:
                return self._rehearse(x, y, watch=count == _REHEARSALS and not self._insist)
            capture = self.captures[x.shape] = self._capture(x.clone(), y.clone())
        torch._foreach_copy_([capture.x, capture.y], [x, y])
        capture.graph.replay()
        return capture.loss

    def _rehearse(self, x: Tensor, y: Tensor, watch: bool) -> Tensor:
        """A real step on the capture's stream, so that libraries set up their state for it."""
        outer = torch.cuda.current_stream(x.device)
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            loss = self._watched(x, y) if watch else self._step(x, y, self._lr)
        outer.wait_stream(self._stream)
        return loss

    def _watched(self, x: Tensor, y: Tensor) -> Tensor:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                loss = self._step(x, y, self._lr)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._waits = any(_WAIT_WARNING in str(warning.message) for warning in caught)
        return loss

    def _capture(self, x: Tensor, y: Tensor) -> _Capture:
        # Graphs share their memory, as none leaves anything in it that outlives the next step.
        pool = next((capture.graph.pool() for capture in self.captures.values()), None)
        graph = torch.cuda.CUDAGraph()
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
