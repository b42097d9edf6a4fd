"""The model as a careful user would write it in plain PyTorch: the yardstick for speed.

Nothing here calls fastsb's kernels or its reference backend. Layers are separate tensors, so those
that a step does not reach cost neither a gradient nor an update.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Beta, kl_divergence

from fastsb._types import Option, Options, Pytree
from fastsb.experiments._products import linear
from fastsb.models import MLP, ConvNet

Layer = Sequence[Tensor]  # A layer is its weight, bias, gain and shift.
Stack = Callable[[Tensor, Tensor, Sequence[Layer]], Tensor]


def unpack(*packed: Pytree) -> list[Layer]:
    """Return a trainable copy of each layer of packed weights, biases, gains and shifts."""
    return [
        [nn.Parameter(t.detach().clone()) for t in layer] for layer in zip(*packed, strict=True)
    ]


def _normalise(y: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return F.batch_norm(y, None, None, gain, shift, training=True)


class Kind(NamedTuple):
    """The activation and the norms of a dense block."""

    activation: Callable[[Tensor], Tensor] = F.leaky_relu_
    layer_norm: bool = False
    norm: bool = True

    def features(self, h: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        h = F.layer_norm(h, h.shape[-1:]) if self.layer_norm else h
        return self.activation(linear(h, weight, bias))

    def scale(self, y: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return _normalise(y, gain, shift) if self.norm else torch.addcmul(shift, y, gain)


_PAPERS_BLOCK = Kind()


def block(h: Tensor, z: Tensor, layer: Layer, kind: Kind = _PAPERS_BLOCK) -> Tensor:
    """Run one block. h is (B, M) or (B, S, M), so that each sample's units are channels of one
    batch norm.

    The mask is folded into the gain and the shift, which saves a pass over the activations.
    """
    weight, bias, gain, shift = layer
    y = kind.features(h.flatten(0, -2), weight, bias).view(len(h), -1)
    y = kind.scale(y, (gain * z).flatten(), (shift * z).flatten())
    return h + y.view(h.shape)


def loop(
    h: Tensor,
    masks: Tensor,
    layers: Sequence[Layer],
    depths: Sequence[int],
    kind: Kind = _PAPERS_BLOCK,
) -> Tensor:
    """Run one sample at a time, each to its own depth, as the method's authors do."""
    outputs = []
    for sample, depth in zip(masks, depths, strict=True):
        out = h
        for z, layer in zip(sample[:depth], layers, strict=False):
            out = block(out, z, layer, kind)
        outputs.append(out)
    return torch.stack(outputs)


def batched(
    h: Tensor, masks: Tensor, layers: Sequence[Layer], kind: Kind = _PAPERS_BLOCK
) -> Tensor:
    """Run all the samples at once, sharing the first layer's work, and return (B, S, M)."""
    (weight, bias, gain, shift), z = layers[0], masks.unbind(1)
    y = kind.scale(kind.features(h, weight, bias), gain, shift)
    h = torch.addcmul(h[:, None], y[:, None], z[0])
    for k in range(1, len(layers)):
        h = block(h, z[k], layers[k], kind)
    return h


def _padding(weight: Tensor) -> tuple[int, int]:
    return weight.shape[-2] // 2, weight.shape[-1] // 2


def _conv_block(h: Tensor, z: Tensor, layer: Layer) -> Tensor:
    """Run one block on h of shape (B, S M, H, W).

    Channels-last samples are the groups of a convolution, and contiguous ones are further images,
    so that neither layout needs a copy.
    """
    (weight, bias, gain, shift), samples = layer, len(z)
    if h.is_contiguous():
        y = F.conv2d(
            h.view(-1, len(weight), *h.shape[2:]), weight, bias, padding=_padding(weight)
        ).view(h.shape)
    else:
        filters = weight.repeat(samples, 1, 1, 1)
        y = F.conv2d(h, filters, bias.repeat(samples), padding=_padding(weight), groups=samples)
    y = F.leaky_relu_(y)
    return h + _normalise(y, (gain * z).flatten(), (shift * z).flatten())


def conv_loop(
    h: Tensor, masks: Tensor, layers: Sequence[Layer], depths: Sequence[int]
) -> list[Tensor]:
    """Do as `loop` does on images, and return each sample's (B, M, H, W)."""
    outputs = [h] * len(masks)
    for s, depth in enumerate(depths):
        for z, layer in zip(masks[s, :depth, None], layers, strict=False):
            outputs[s] = _conv_block(outputs[s], z, layer)
    return outputs


def conv_batched(h: Tensor, masks: Tensor, layers: Sequence[Layer]) -> Tensor:
    """Do as `batched` does on images, and return (B, S M, H, W) in the layout of h."""
    (weight, bias, gain, shift), z = layers[0], masks.unbind(1)
    y = _normalise(F.leaky_relu_(F.conv2d(h, weight, bias, padding=_padding(weight))), gain, shift)
    if h.is_contiguous():
        h = torch.addcmul(h[:, None], y[:, None], z[0][..., None, None]).flatten(1, 2)
    else:
        h, y = (t.movedim(1, -1)[..., None, :] for t in (h, y))
        h = torch.addcmul(h, y, z[0]).flatten(3).movedim(-1, 1)
    for k in range(1, len(layers)):
        h = _conv_block(h, z[k], layers[k])
    return h


def draw_masks(nu: Tensor, width: int, temperature: float) -> Tensor:
    """Draw Concrete masks (S, K, M) from sticks (S, K)."""
    logits = torch.logit(nu.cumprod(1), eps=1e-12)[..., None]
    noise = torch.logit(torch.rand(*nu.shape, width, device=nu.device), eps=1e-7)
    return torch.sigmoid((logits + noise) / temperature)


def decay_groups(parameters: Sequence[Tensor]) -> list[Options]:
    """Return parameter groups with `fit`'s default weight decay, which applies only to matrices and
    filters.
    """
    matrices = [p for p in parameters if p.dim() > 1]
    others = [p for p in parameters if p.dim() <= 1]
    return [{"params": matrices, "weight_decay": 0.05}, {"params": others, "weight_decay": 0.0}]


class EagerTrainer:
    """A copy of an `MLP` regressor, with torch's own samplers and fused AdamW.

    `stack` is `batched`, or None for `loop`. It is spared the running
    statistics, which fastsb's step keeps.
    """

    def __init__(
        self,
        model: MLP | ConvNet,
        rows: int,
        num_samples: int,
        lr: float,
        stack: Stack | None = batched,
    ) -> None:
        units, sticks = model.stack, model.stack.sticks
        self.layers = unpack(units.weight, units.bias, units.gain, units.shift)
        others = (*model.input.parameters(), *model.head.parameters(), *sticks.parameters())
        scale = units.weight.new_zeros(())
        self.others = [nn.Parameter(p.detach().clone()) for p in (*others, scale)]
        alpha, beta = scale.new_tensor(sticks.prior)
        self.prior = Beta(alpha, beta, validate_args=False)
        self.width, self.temperature = sticks.width, sticks.temperature
        self.rows, self.num_samples, self.stack = rows, num_samples, stack
        parameters = [*self.others, *(p for layer in self.layers for p in layer)]
        self.optimizer = torch.optim.AdamW(decay_groups(parameters), lr=lr, fused=True)

    def _draw(self, masks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the masks, their depths and the KL term.

        The masks are drawn unless they are given.
        """
        log_a, log_b = self.others[4:6]
        posterior = Beta(log_a.exp(), log_b.exp(), validate_args=False)
        if masks is None:
            nu = posterior.rsample(torch.Size([self.num_samples]))
            masks = draw_masks(nu, self.width, self.temperature)
        number = torch.arange(1, masks.shape[1] + 1, device=masks.device)
        depths = (number * (masks.detach().sum(2) > 0.01)).amax(1)
        return masks, depths, kl_divergence(posterior, self.prior).sum() / self.rows

    def loss(self, x: Tensor, y: Tensor, masks: Tensor | None = None) -> Tensor:
        masks, depths, kl = self._draw(masks)
        sample_depths = depths.tolist()
        return (
            self._nll(
                x, y, masks, sample_depths if self.stack is None else [max(*sample_depths, 1)]
            )
            + kl
        )

    def _nll(self, x: Tensor, y: Tensor, masks: Tensor, depths: list[int]) -> Tensor:
        """Return the negative log-likelihood.

        `depths` holds each sample's depth for the loop, and otherwise only the greatest.
        """
        w_in, b_in, w_out, b_out, _, _, log_scale = self.others
        h = F.leaky_relu_(linear(x, w_in, b_in))
        if self.stack is None:
            h = loop(h, masks, self.layers, depths)
        else:
            h, y = self.stack(h, masks, self.layers[: depths[0]]), y[:, None]
        out = linear(h, w_out, b_out)
        return 0.5 * F.mse_loss(out, y.expand_as(out)) * (-2 * log_scale).exp() + log_scale

    def step(self, x: Tensor, y: Tensor, masks: Tensor | None = None) -> None:
        self.optimizer.zero_grad()
        self.loss(x, y, masks).backward()
        self.optimizer.step()


def _enter(x: Tensor, weight: Tensor, bias: Tensor | None, layout: torch.memory_format) -> Tensor:
    h = F.conv2d(x.to(memory_format=torch.channels_last), weight, bias, padding=2)
    return F.leaky_relu(F.max_pool2d(h, 2)).contiguous(memory_format=layout)


class EagerImageTrainer(EagerTrainer):
    """A copy of a `ConvNet` classifier. `stack` is `conv_batched`, or None for `conv_loop`."""

    def __init__(self, model: ConvNet, *, layout: torch.memory_format, **options: Option) -> None:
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
            h = self.stack(h, masks, self.layers[: depths[0]]).mean((2, 3))
        ones = torch.ones_like(masks[:, 0])
        out = linear(block(h.view(len(h), *ones.shape), ones, self.dense), w_out, b_out)
        return F.cross_entropy(out.flatten(0, 1), y.repeat_interleave(len(masks)))


def _add_branch(h: Tensor, y: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(h, F.leaky_relu(y), gain).add_(shift)


@torch.no_grad()
def predict_images(
    model: ConvNet,
    x: Tensor,
    masks: Tensor,
    layout: torch.memory_format,
    add_branch: Callable[..., Tensor] = _add_branch,
) -> Tensor:
    """Return class probabilities under hard masks (S, K, M). The samples share the first layer's
    convolution and skip their empty layers, and the batch norms are folded. `add_branch` may be a
    compiled form of the default.
    """

    def folded(units: torch.nn.Module) -> tuple[Tensor, Tensor]:
        state = units.state_dict()
        gain, seen = (
            state["gain"] * (state["running_var"] + 1e-5).rsqrt(),
            state["running_count"] > 0,
        )
        return gain * seen, (state["shift"] - gain * state["running_mean"]) * seen

    def branch(h: Tensor, k: int) -> Tensor:
        return F.conv2d(h, filters[k], model.stack.bias[k], padding=1)

    gains, shifts = ((values * masks)[..., None, None] for values in folded(model.stack))
    filters = [weight.contiguous(memory_format=layout) for weight in model.stack.weight]
    entered = _enter(x, model.input.weight, model.input.bias, layout)
    first, pooled = branch(entered, 0), []
    for s, live in enumerate(masks.any(2).tolist()):
        h = entered
        for k in (k for k, used in enumerate(live) if used):
            h = add_branch(h, branch(h, k) if k else first, gains[s, k], shifts[s, k])
        pooled.append(h.mean((2, 3)))
    h, (gain, shift) = torch.stack(pooled), folded(model.dense)
    h = h + F.leaky_relu_(linear(h, model.dense.weight, model.dense.bias)) * gain + shift
    return model.head(h).softmax(2).mean(0)
