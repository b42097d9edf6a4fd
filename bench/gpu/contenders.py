"""What a good PyTorch user adds on a GPU to the models of `fastsb.experiments._eager`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.experiments import _eager
from fastsb.models import MLP


def graphed(function: Callable[..., Any], *examples: Tensor) -> Callable[..., Any]:
    """`function` as a CUDA graph. A call copies its arguments in, and replays."""
    static = [t.detach().clone().requires_grad_(t.requires_grad) for t in examples]
    targets, stream, graph = (
        [t.detach() for t in static],
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(*static)
    with torch.cuda.graph(graph, stream=stream):
        result = function(*static)

    def replay(*arguments: Tensor, owner: Any = function) -> Any:  # which keeps its tensors alive
        torch._foreach_copy_(targets, [t.detach() for t in arguments])
        graph.replay()
        return result

    return replay


def conv_channels_last(h: Tensor, masks: Tensor, layers: Sequence[_eager.Layer]) -> Tensor:
    """The samples as further images in cuDNN's best layout. Returns (S, B, H, W, M)."""
    state = h.movedim(1, -1)[None]
    for z, (weight, bias, gain, shift) in zip(masks.unbind(1), layers, strict=False):
        y = F.conv2d(state.flatten(0, 1).movedim(-1, 1), weight, bias, padding=1)
        y = F.leaky_relu(y).movedim(1, -1).view(state.shape)
        variance, mean = torch.var_mean(y, (1, 2, 3), correction=0, keepdim=True)
        scale = torch.rsqrt(variance + 1e-5) * (gain * z)[:, None, None, None]
        state = state + torch.addcmul((shift * z)[:, None, None, None], y - mean, scale)
    return state


class FixedDepthTrainer:
    """`EagerTrainer` cut off at `depth` layers, so that it never waits to learn a draw's depth.

    All of the loss but the Gamma draws is one function, which `wrap` may compile.
    """

    def __init__(
        self,
        model: MLP,
        rows: int,
        samples: int,
        lr: float,
        depth: int,
        wrap: Callable = lambda f: f,
    ) -> None:
        self._eager = eager = _eager.EagerTrainer(model, rows, samples, lr)
        *self._ends, log_a, log_b, self._log_scale = eager.others
        self.logs = nn.Parameter(torch.stack([log_a, log_b]).detach())
        self._layers, self._loss = eager.layers[:depth], wrap(self.loss)
        layers = [p for layer in self._layers for p in layer]
        parameters = [*self._ends, self.logs, self._log_scale, *layers]
        self._optimizer = torch.optim.AdamW(parameters, lr=lr, fused=True, capturable=True)
        self._prior = model.stack.sticks.prior

    def loss(self, x: Tensor, y: Tensor, gammas: Tensor, masks: Tensor | None = None) -> Tensor:
        eager, (w_in, b_in, w_out, b_out), (alpha, beta) = self._eager, self._ends, self._prior
        if masks is None:
            # Not cumprod, whose backward pass waits for the GPU.
            pi = (gammas[:, 0] / gammas.sum(1)).log().cumsum(1).exp()[..., None]
            noise = torch.rand(*pi.shape[:2], eager.width, device=x.device).logit(1e-7)
            masks = torch.sigmoid((pi.logit(1e-7) + noise) / eager.temperature)
        h = _eager.batched(F.leaky_relu(F.linear(x, w_in, b_in)), masks, self._layers)
        errors = F.linear(h, w_out, b_out) - y[:, None]
        nll = 0.5 * errors.square().mean() * (-2 * self._log_scale).exp() + self._log_scale
        a, b = self.logs.exp()
        kl = (a + b).lgamma() - a.lgamma() - b.lgamma() - (a - alpha + b - beta) * (a + b).digamma()
        kl = kl + (a - alpha) * a.digamma() + (b - beta) * b.digamma()  # less a constant
        return nll + kl.sum() / eager.rows

    def step(self, x: Tensor, y: Tensor) -> None:
        self._optimizer.zero_grad()
        shapes = self.logs[:, : len(self._layers)].exp().expand(self._eager.num_samples, -1, -1)
        self._loss(x, y, torch._standard_gamma(shapes)).backward()
        self._optimizer.step()
