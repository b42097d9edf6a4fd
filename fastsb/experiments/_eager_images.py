"""`ConvNet` in plain PyTorch, for the eager row of the image study's costs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.experiments._eager import EagerTrainer, block, conv_loop, unpack
from fastsb.models import ConvNet


def _enter(x: Tensor, weight: Tensor, bias: Tensor | None, layout: torch.memory_format) -> Tensor:
    h = F.conv2d(x.to(memory_format=torch.channels_last), weight, bias, padding=2)
    return F.leaky_relu(F.max_pool2d(h, 2)).contiguous(memory_format=layout)


class EagerImageTrainer(EagerTrainer):
    """A copy of a `ConvNet` classifier. `stack` is `conv_batched`, or None for `conv_loop`."""

    def __init__(self, model: ConvNet, *, layout: torch.memory_format, **options: Any) -> None:
        super().__init__(model, **options)
        self.layout = layout
        (self.dense,) = unpack(*(p[None] for p in model.dense.parameters()))
        self.optimizer.add_param_group({"params": self.dense})

    def _nll(self, x: Tensor, y: Tensor, masks: Tensor, depths: list[int]) -> Tensor:
        w_in, b_in, w_out, b_out, *_ = self.others
        h = _enter(x, w_in, b_in, self.layout)
        if self.stack is None:
            states = conv_loop(h, masks, self.layers, depths)
            h = torch.cat([state.mean((2, 3)) for state in states], 1)
        else:
            h = self.stack(h, masks, self.layers[: max(*depths, 1)]).mean((2, 3))
        ones = torch.ones_like(masks[:, 0])
        out = F.linear(block(h.view(len(h), *ones.shape), ones, self.dense), w_out, b_out)
        return F.cross_entropy(out.flatten(0, 1), y.repeat_interleave(len(masks)))


@torch.no_grad()
def predict_images(model: ConvNet, x: Tensor, masks: Tensor, layout: torch.memory_format) -> Tensor:
    """Class probabilities under hard masks (S, K, M). The samples share the first layer's
    convolution and skip their empty layers, and the batch norms are folded."""

    def folded(units: torch.nn.Module) -> tuple[Tensor, Tensor]:
        own = units.state_dict()
        gain, seen = own["gain"] * (own["running_var"] + 1e-5).rsqrt(), own["running_count"] > 0
        return gain * seen, (own["shift"] - gain * own["running_mean"]) * seen

    def branch(h: Tensor, k: int) -> Tensor:
        return F.leaky_relu_(F.conv2d(h, model.stack.weight[k], model.stack.bias[k], padding=1))

    gains, shifts = ((values * masks)[..., None, None] for values in folded(model.stack))
    entered = _enter(x, model.input.weight, model.input.bias, layout)
    first, pooled = branch(entered, 0), []
    for s, live in enumerate(masks.any(2).tolist()):
        h = entered
        for k in (k for k, used in enumerate(live) if used):
            h = torch.addcmul(h, branch(h, k) if k else first, gains[s, k]).add_(shifts[s, k])
        pooled.append(h.mean((2, 3)))
    h, (gain, shift) = torch.stack(pooled), folded(model.dense)
    h = h + F.leaky_relu_(F.linear(h, model.dense.weight, model.dense.bias)) * gain + shift
    return model.head(h).softmax(2).mean(0)
