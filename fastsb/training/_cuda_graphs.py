"""Replays a training step from a CUDA graph, which saves the host's work of launching it."""

import gc
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._warnings import warn
from fastsb.nn import Inputs, is_builtin, map_rows, row_tensors
from fastsb.training._likelihood import Likelihood
from fastsb.training._steps import GeneralStep, Scalar, StepByStep, StepParts

# A step function maps x, y and the learning rate to the loss.
_StepFunction = Callable[[Tensor, Inputs, Tensor], Tensor]
# A kind of batch is the shape and the dtype of each tensor of x and y.
_BatchKind = tuple[tuple[torch.Size, torch.dtype], ...]

# The first step compiles and checks the kernels, and the second reveals any synchronisation.
_WARM_UPS = 2
# Each capture holds a batch and a graph, and takes the time of several steps to make.
_MAX_CAPTURES = 8
_ERROR_MODE = "thread_local"  # A loader's thread may pin memory during a capture.
_SYNC_WARNING = "called a synchronizing CUDA operation"


def runs_no_user_code(root: nn.Module) -> bool:
    """Return whether the model is safe to capture.

    A replay skips Python, so a user's `forward` or hook would not run again.
    """
    hooked = any(map(_compat.has_gradient_hooks, root.parameters()))
    own_loss = any(
        isinstance(module, Likelihood) and not type(module).__module__.startswith("fastsb.")
        for module in root.modules()
    )
    return not (hooked or own_loss) and all(map(is_builtin, root.modules()))


def renew_gradient_accumulators(parameters: Sequence[Tensor]) -> None:
    """Make the next forward pass create the autograd nodes that write each parameter's `grad`.

    Such a node runs on the stream where it was created, and lives as long as any output that
    depends on it. One that is left from `out = model(x)` would lead a capture onto the default
    stream, which CUDA forbids. torch forgets the node when the parameter's dtype changes.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return  # A DistributedDataParallel around the model would lose its hooks on the nodes.
    for parameter in parameters:
        values = parameter.data
        parameter.data = values.new_empty(0, dtype=torch.complex64)
        parameter.data = values


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    x: Tensor
    y: Inputs
    loss: Tensor


class CudaGraphRunner:
    """Calls `step`. Each kind of batch is run twice as it is, and captured the third time.

    Batches are of one kind if x and y have the same shapes and dtypes. Once `_MAX_CAPTURES` kinds
    are captured, any others run without a graph. Unless `required`, all steps run without one if a
    step waits for the GPU or a capture fails. The loss that a replay returns is overwritten by the
    next.

    Args:
        step: A whole training step, which leaves no gradients behind.
        parameters: The parameters that the step trains.
        generator: The generator that the step draws from, perhaps besides torch's default
            generator.
        required: Whether to capture in any case, and to raise if that fails.
    """

    def __init__(
        self,
        step: _StepFunction,
        parameters: Sequence[Tensor],
        generator: torch.Generator,
        *,
        required: bool,
    ) -> None:
        self._step, self._trained, self._generator = step, parameters, generator
        self._required, self._may_capture = required, True
        self._lr = torch.zeros((), dtype=torch.float32, device=generator.device)
        self._stream = torch.cuda.Stream(generator.device)
        # Graphs share their memory, as none leaves anything in it that outlives the next step.
        self._pool = torch.cuda.graph_pool_handle()
        self._warm_ups = Counter[_BatchKind]()
        self.captures: dict[_BatchKind, _Capture] = {}

    def __call__(self, x: Tensor, y: Inputs, lr: float) -> Tensor:
        self._lr.fill_(lr)
        tensors = [x, *row_tensors(y)]
        kind = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        if kind not in self.captures and self._may_capture and len(self.captures) < _MAX_CAPTURES:
            renew_gradient_accumulators(self._trained)
            self._warm_ups[kind] += 1
            if (count := self._warm_ups[kind]) <= _WARM_UPS:
                return self._warm_up(x, y, note_syncs=count == _WARM_UPS and not self._required)
            self._try_to_capture(kind, x, y)
        if (capture := self.captures.get(kind)) is None:
            return self._step(x, y, self._lr)
        _compat.foreach_copy([capture.x, *row_tensors(capture.y)], tensors)
        capture.graph.replay()
        return capture.loss

    def _warm_up(self, x: Tensor, y: Inputs, note_syncs: bool) -> Tensor:
        """Take a real step on the capture's stream, so that libraries set up their state for that
        stream.
        """
        outer = torch.cuda.current_stream(x.device)
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            loss = self._step_noting_syncs(x, y) if note_syncs else self._step(x, y, self._lr)
        outer.wait_stream(self._stream)
        return loss

    def _step_noting_syncs(self, x: Tensor, y: Inputs) -> Tensor:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                loss = self._step(x, y, self._lr)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._may_capture = not any(_SYNC_WARNING in str(warning.message) for warning in caught)
        return loss

    def _try_to_capture(self, kind: _BatchKind, x: Tensor, y: Inputs) -> None:
        """Try to capture the step.

        A capture only records the step, so the step is still to be taken if the capture fails.
        """
        try:
            self.captures[kind] = self._capture(x.clone(), map_rows(Tensor.clone, y))
        except RuntimeError as error:
            if self._required:
                error.add_note("fastsb could not capture the step; pass cuda_graph=False to fit")
                raise
            self._may_capture = False
            self.captures.clear()
            warn(
                f"fit goes on without a CUDA graph, which is slower, as it could not capture the "
                f"step ({error.__context__ or error}); pass cuda_graph=False to skip the attempt",
                RuntimeWarning,
            )

    def _new_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # A replay draws afresh only from registered generators. From 2.14 on, torch registers
        # each at its first use in the capture.
        if torch.__version__ < "2.14":
            graph.register_generator_state(self._generator)
        return graph

    def _capture(self, x: Tensor, y: Inputs) -> _Capture:
        # Freeing an earlier run's graph during the capture would invalidate it.
        gc.collect()
        graph = self._new_graph()
        # torch.cuda.graph does not restore the caller's stream if the capture fails.
        with torch.cuda.device(x.device), torch.cuda.stream(self._stream):
            try:
                with torch.cuda.graph(graph, self._pool, self._stream, _ERROR_MODE):
                    loss = self._step(x, y, self._lr)
            except BaseException:
                self._recover()
                raise
        return _Capture(graph, x, y, loss)

    def _recover(self) -> None:
        """Undo what a failed capture has left behind, on the capture's stream."""
        # These tensors hold no values, as the kernels that would write them never ran.
        for parameter in self._trained:
            parameter.grad = None
        torch.clear_autocast_cache()
        _compat.stop_allocating_from(self._pool)
        # In older releases of torch, the run's generator and the default one refuse to draw
        # until a capture has ended well. This one is never replayed.
        graph = self._new_graph()
        graph.capture_begin(capture_error_mode=_ERROR_MODE)
        self._lr.add_(0)  # torch warns of an empty graph.
        graph.capture_end()


class CudaGraphStep(StepByStep):
    """Replays the general step, and takes it as it is where that cannot be captured.

    Args:
        parts: What the step is built from.
        general: The step to capture.
        required: Whether to capture in any case, and to raise if that fails.
        kl_varies: Whether the KL's weight changes, so that the graph must read it from a tensor.
    """

    most_steps = 1  # A replay overwrites the loss of the previous one.

    def __init__(
        self, parts: StepParts, general: GeneralStep, *, required: bool, kl_varies: bool
    ) -> None:
        super().__init__(parts)
        generator, self._general = parts.generators.for_layers, general
        self.route, self.reason = general.route, general.reason
        self._kl_weight: Scalar = torch.zeros((), device=generator.device) if kl_varies else 0.0
        self._runner = CudaGraphRunner(
            self._take_general, parts.optimizer.parameters, generator, required=required
        )

    def _take_general(self, x: Tensor, y: Inputs, lr: Tensor) -> Tensor:
        return torch.as_tensor(self._general.take_one(x, y, lr, self._kl_weight)[0])

    def take_one(self, x: Tensor, y: Inputs, lr: float, kl_weight: float) -> tuple[Scalar, Scalar]:
        old = self._kl_weight
        self._kl_weight = old.fill_(kl_weight) if isinstance(old, Tensor) else kl_weight
        loss = self._runner(x, y, lr)
        if self._runner.captures:
            self.route, self.reason = "cuda_graph", ""
        else:
            self.route, self.reason = self._general.route, self._general.reason
        return loss, math.nan  # The graph keeps no KL term apart.
