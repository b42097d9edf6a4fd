"""What a good PyTorch user adds on a GPU to the models of `fastsb.experiments._eager`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.gpu.settings import Settings
from fastsb.experiments import _eager

WARM_UP_CALLS = 4  # The last of so many calls captures a `Replayed` function, and replays it.


class Replayed:
    """Calls a function of tensors as it is at first, and from then on replays it in a CUDA graph.

    The result of a replay is overwritten by the next.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function, self._calls = function, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, *arguments: Tensor) -> object:
        self._calls += 1
        if self._calls == 1:
            self._inputs = [argument.clone() for argument in arguments]
        elif arguments:
            torch._foreach_copy_(self._inputs, list(arguments))
        if self._calls < WARM_UP_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function(*self._inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if self._calls == WARM_UP_CALLS:
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._result = self._function(*self._inputs)
        self._graph.replay()
        return self._result


class Mode(NamedTuple):
    """How a rival's code is run. A rehearsal traces it but generates no code, and has no graphs."""

    compiled: bool
    in_graph: bool

    def compile(self, function: Callable, settings: Settings) -> Callable:
        if not self.compiled:
            return function
        backend = "eager" if settings.is_rehearsal else "inductor"
        return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)

    def capture(self, function: Callable, settings: Settings) -> Callable:
        return Replayed(function) if self.in_graph and not settings.is_rehearsal else function


# The rivals' columns, in the order in which they are run.
MODES = {
    "eager": Mode(compiled=False, in_graph=False),
    "graph": Mode(compiled=False, in_graph=True),
    "compiled graph": Mode(compiled=True, in_graph=True),
    "compiled": Mode(compiled=True, in_graph=False),
}


def training_step(
    loss_of: Callable[[Tensor, Tensor], Tensor], parameters: Sequence[Tensor], decay: bool = True
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return step(x, y, learning_rate) with fused AdamW, which never waits for the GPU."""
    rate = parameters[0].new_zeros(())
    groups = (
        _eager.decay_groups(parameters) if decay else [{"params": parameters, "weight_decay": 0}]
    )
    optimizer = torch.optim.AdamW(groups, lr=1.0, fused=True, capturable=rate.is_cuda)
    for group in optimizer.param_groups:
        group["lr"] = rate

    def step(x: Tensor, y: Tensor, learning_rate: Tensor) -> Tensor:
        rate.copy_(learning_rate)
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def train(step: Callable, x: Tensor, y: Tensor, *, epochs: int, batch: int, lr: float) -> Tensor:
    """Run `fit`'s loop and cosine schedule without waiting for the GPU. Return the last loss."""
    steps = epochs * (len(x) // batch)
    angles = torch.arange(steps, device=x.device) * (math.pi / steps)
    rates = iter((lr * (1 + angles.cos()) / 2).unbind())
    for _ in range(epochs):
        order = torch.randperm(len(x), device=x.device)
        for inputs, targets in zip(x[order].split(batch), y[order].split(batch), strict=True):
            loss = step(inputs, targets, next(rates))
    return loss


def pooled_channels_last(h: Tensor, masks: Tensor, layers: Sequence[_eager.Layer]) -> Tensor:
    """Run the samples as further images in cuDNN's best layout. Return (B, S M, 1, 1) means."""
    state = h.movedim(1, -1)[None]
    for z, (weight, bias, gain, shift) in zip(masks.unbind(1), layers, strict=False):
        y = F.conv2d(state.flatten(0, 1).movedim(-1, 1), weight, bias, padding=1)
        y = F.leaky_relu(y).movedim(1, -1).reshape(state.shape)
        variance, mean = torch.var_mean(y, (1, 2, 3), correction=0, keepdim=True)
        scale = torch.rsqrt(variance + 1e-5) * (gain * z)[:, None, None, None]
        state = state + torch.addcmul((shift * z)[:, None, None, None], y - mean, scale)
    return state.mean((2, 3)).transpose(0, 1).contiguous().view(len(h), -1, 1, 1)


class FixedDepthLoss:
    """An `EagerTrainer`'s loss, cut off so that it never waits to learn the depth of a draw.

    All of it but the random numbers is one function, `given_noise`, which `mode` may compile.
    """

    def __init__(self, eager: _eager.EagerTrainer, mode: Mode, settings: Settings) -> None:
        self.eager, self._depth = eager, settings.depth
        # One vector holds ln a and then ln b, which saves launches and is spared weight decay.
        self._logs = nn.Parameter(torch.cat(eager.others[4:6]).detach())
        self._alpha, self._beta = eager.prior.concentration1, eager.prior.concentration0
        self._log_prior_norm = (
            self._alpha.lgamma() + self._beta.lgamma() - (self._alpha + self._beta).lgamma()
        )
        layers = [*eager.layers[: self._depth], getattr(eager, "dense", [])]
        self.parameters = [*eager.others, self._logs, *(p for layer in layers for p in layer)]
        self.given_noise = mode.compile(self._given_noise, settings)

    def draw_noise(self) -> tuple[Tensor, Tensor]:
        """Return the sticks' Gamma draws (S, 2, depth) and uniform numbers (S, depth, M)."""
        samples = self.eager.num_samples
        shapes = self._logs.view(2, -1)[:, : self._depth].exp()
        uniform = torch.rand(samples, self._depth, self.eager.width, device=shapes.device)
        return torch._standard_gamma(shapes.expand(samples, -1, -1)), uniform

    def masks(self, gammas: Tensor, uniform: Tensor) -> Tensor:
        # The backward pass of cumprod would wait for the GPU.
        keep_rates = (gammas[:, 0] / gammas.sum(1)).log().cumsum(1).exp()[..., None]
        logits = keep_rates.logit(1e-7) + uniform.logit(1e-7)
        return torch.sigmoid(logits / self.eager.temperature)

    def _given_noise(self, x: Tensor, y: Tensor, gammas: Tensor, uniform: Tensor) -> Tensor:
        depths = [self._depth] * self.eager.num_samples
        nll = self.eager._nll(x, y, self.masks(gammas, uniform), depths)
        a, b = self._logs.view(2, -1).exp().unbind()
        excess_a, excess_b = a - self._alpha, b - self._beta
        kl = self._log_prior_norm + (a + b).lgamma() - a.lgamma() - b.lgamma()
        kl = kl + excess_a * a.digamma() + excess_b * b.digamma()
        kl = kl - (excess_a + excess_b) * (a + b).digamma()
        return nll + kl.sum() / self.eager.rows

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return self.given_noise(x, y, *self.draw_noise())
