"""The operations of `fastsb.functional`, forward and backward."""

import math
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Beta, kl_divergence

import fastsb.functional as SF
from bench import workloads
from bench.breadth._registry import Pair, close, job, same_moments, with_gradients
from bench.jobs import LAYOUTS, fastest
from bench.rivals.layers import relaxed_masks
from bench.rivals.lwta import EULER
from fastsb.experiments import _eager
from fastsb.experiments._products import linear

DENSE = (37, 23), (611, 301)  # rows and width
SIGNALS, IMAGES = ((5, 7, 29), (27, 43, 211)), ((3, 7, 9, 11), (21, 37, 19, 23))
MATRICES = (22, 13), (1202, 517)
SAMPLES, KEEP_RATES = 3, torch.tensor([0.9, 0.6, 0.2])


def leaf(*shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return (mean + std * torch.randn(shape)).requires_grad_()


def unit_masks(width: int) -> Tensor:
    masks = relaxed_masks(KEEP_RATES.logit()[:, None], SAMPLES, len(KEEP_RATES), width)
    return (masks * (masks > workloads.CUTOFF)).requires_grad_()


@job("functional", "`masked_residual_stack`", "PyTorch", DENSE)
@job("functional", "`masked_residual_stack`, all units, one sample", "PyTorch", DENSE, full=True)
def dense_stack(size: tuple[int, int], full: bool = False) -> Pair:
    h, width = leaf(*size), size[1]
    masks = torch.ones(1, 3, width) if full else unit_masks(width)
    packed = [p.requires_grad_() for p in workloads.parameters(3, width)]
    layers = _eager.unpack(*packed)
    return (
        with_gradients(lambda: SF.masked_residual_stack(h, masks, *packed), h, masks, *packed),
        with_gradients(
            lambda: _eager.batched(h, masks, layers).transpose(0, 1), h, masks, *chain(*layers)
        ),
    )


@job("functional", "`masked_residual_linear`, a mask for each row", "PyTorch", DENSE)
def dense_layer(size: tuple[int, int]) -> Pair:
    h, mask = leaf(*size), (torch.rand(size) < 0.8).float()
    ((weight, bias, gain, shift),) = (layer,) = _eager.unpack(*workloads.parameters(1, size[1]))

    def theirs() -> Tensor:
        features = F.leaky_relu_(linear(h, weight, bias))
        return torch.addcmul(h, F.batch_norm(features, None, None, gain, shift, True), mask)

    return (
        with_gradients(lambda: SF.masked_residual_linear(h, mask, *layer), h, *layer),
        with_gradients(theirs, h, *layer),
    )


def plain_convolutions(h: Tensor, masks: Tensor, packed: list[Tensor]) -> Pair:
    """Return the fastest of a loop over the samples and a batch of them, in either layout."""

    def form(batched: bool, layout: torch.memory_format) -> Pair:
        images = (h if h.dim() == 4 else h[:, :, None]).detach()
        images = images.contiguous(memory_format=layout).requires_grad_()
        layers = _eager.unpack(packed[0] if h.dim() == 4 else packed[0].unsqueeze(3), *packed[1:])
        for layer in layers:
            layer[0].data = layer[0].data.contiguous(memory_format=layout)

        def forward() -> Tensor:
            if batched:
                out = _eager.conv_batched(images, masks, layers)
                return out.unflatten(1, (len(masks), -1)).transpose(0, 1)
            states = _eager.conv_loop(images, masks, layers, [len(layers)] * len(masks))
            return torch.stack(states) if len(states) > 1 else states[0][None]

        run = with_gradients(forward, images, masks, *chain(*layers))
        return lambda: run() if h.dim() == 4 else run().squeeze(3)

    return fastest(form(batched, layout) for batched in (False, True) for layout in LAYOUTS)


@job("functional", "`masked_residual_conv_stack`", "PyTorch", IMAGES)
@job("functional", "`masked_residual_conv1d_stack`", "PyTorch", SIGNALS)
def convolution_stack(size: tuple[int, ...]) -> Pair:
    h, masks = leaf(*size), unit_masks(size[1])
    packed = [p.requires_grad_() for p in workloads.parameters(3, size[1], *[3] * (len(size) - 2))]
    stack = SF.masked_residual_conv_stack if len(size) == 4 else SF.masked_residual_conv1d_stack
    ours = with_gradients(lambda: stack(h, masks, *packed), h, masks, *packed)
    return ours, plain_convolutions(h, masks, packed)


@job("functional", "`masked_residual_conv2d`, 5 x 5", "PyTorch", IMAGES)
@job("functional", "`masked_residual_conv1d`, 5 taps", "PyTorch", SIGNALS)
def convolution_layer(size: tuple[int, ...]) -> Pair:
    h, mask = leaf(*size), (torch.rand(size[1]) < 0.8).float()
    packed = workloads.parameters(1, size[1], *[5] * (len(size) - 2))
    (layer,) = _eager.unpack(*packed)
    function = SF.masked_residual_conv2d if len(size) == 4 else SF.masked_residual_conv1d
    ours = with_gradients(lambda: function(h, mask, *layer)[None], h, *layer)
    return ours, plain_convolutions(h, mask[None, None], packed)


@job("functional", "`sample_structure`", "PyTorch", ((7, 23, 3), (29, 301, 47)), same_moments(0.6))
def sample_structure(size: tuple[int, int, int]) -> Pair:
    depth, width, samples = size
    a, b = leaf(depth, mean=30.0), leaf(depth, mean=6.0)

    def theirs() -> Tensor:
        sticks = Beta(a, b, validate_args=False).rsample((samples,))
        return _eager.draw_masks(sticks, width, 0.1)

    ours = with_gradients(lambda: SF.sample_structure(a, b, width, samples).masks, a, b)
    return ours, with_gradients(theirs, a, b)


@job("functional", "`beta_kl`", "`torch.distributions`", (13, 70_001))
def beta_kl(size: int) -> Pair:
    a, b = leaf(size, mean=9.0), leaf(size, mean=7.0)
    prior = Beta(torch.tensor(1.1), torch.tensor(2.0))
    theirs = with_gradients(lambda: kl_divergence(Beta(a, b, validate_args=False), prior), a, b)
    return with_gradients(lambda: SF.beta_kl(a, b, 1.1, 2.0), a, b), theirs


@job("functional", "`concrete_bernoulli`", "PyTorch", MATRICES, same_moments())
def concrete_bernoulli(size: tuple[int, int]) -> Pair:
    logits = leaf(*size)
    theirs = with_gradients(lambda: relaxed_masks(logits, *size, temperature=0.3), logits)
    return with_gradients(lambda: SF.concrete_bernoulli(logits, 0.3), logits), theirs


@job("functional", "`gumbel_softmax`", "PyTorch", ((22, 13), (20_011, 7)), same_moments())
def gumbel_softmax(size: tuple[int, int]) -> Pair:
    logits = leaf(*size)

    def theirs() -> Tensor:  # `F.gumbel_softmax` takes longer, in its exponential draws.
        return ((logits - torch.rand(size).clamp_(min=1e-30).log_().neg_().log_()) / 0.3).softmax(1)

    ours = with_gradients(lambda: SF.gumbel_softmax(logits, 0.3), logits)
    return ours, with_gradients(theirs, logits)


@job("functional", "`compete`", "PyTorch", ((13, 27), (517, 1203)), same_moments())
def compete(size: tuple[int, int]) -> Pair:
    h = leaf(*size)

    def theirs() -> Tensor:
        blocks = h.unflatten(1, (-1, 3)).transpose(1, 2).contiguous()
        log_shares = blocks.log_softmax(1)
        noise = torch.rand_like(blocks).clamp_(min=1e-30).log_().neg_().log_()
        kl = (log_shares.exp() * (log_shares + math.log(3))).sum()
        won = blocks * ((blocks - noise) / 0.5).softmax(1)
        return won.transpose(1, 2).flatten(1) + kl / h.numel()

    def ours() -> Tensor:
        output, kl = SF.compete(h, 3, 0.5)
        return output + kl / h.numel()

    return with_gradients(ours, h), with_gradients(theirs, h)


@job("functional", "`winners`", "PyTorch", ((13, 22), (517, 1202)))
def winners(size: tuple[int, int]) -> Pair:
    h = torch.randn(size)

    def theirs() -> Tensor:
        first, second = h.unflatten(1, (-1, 2)).unbind(2)
        leads = first >= second
        return torch.stack([first * leads, second * ~leads], 2).flatten(1)

    return lambda: SF.winners(h, 2), theirs


def posterior(outputs: int, inputs: int) -> tuple[Tensor, Tensor, Tensor]:
    return leaf(outputs, inputs), leaf(outputs, inputs, mean=-3.0), leaf(outputs // 2, inputs)


@job("functional", "`gated_weights`", "PyTorch", MATRICES, same_moments(0.35))
def gated_weights(size: tuple[int, int]) -> Pair:
    mean, log_std, logits = tensors = posterior(*size)

    def theirs() -> Tensor:
        weights = torch.addcmul(mean, log_std.exp(), torch.randn_like(mean)).unflatten(0, (-1, 2))
        gates = relaxed_masks(logits, *logits.shape, temperature=0.5)
        return (weights * gates[:, None]).flatten(0, 1)

    ours = with_gradients(lambda: SF.gated_weights(*tensors, 0.5), *tensors)
    return ours, with_gradients(theirs, *tensors)


@job("functional", "`gated_weights_kl`", "PyTorch", MATRICES)
def gated_weights_kl(size: tuple[int, int]) -> Pair:
    mean, log_std, logits = tensors = posterior(*size)
    on, off = log_probs = torch.tensor([0.3, 0.7]).log()[:, None].repeat(1, len(logits))

    def theirs() -> Tensor:
        weights = 0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std
        weights = weights.unflatten(0, (-1, 2)).sum(1)
        gated = logits.sigmoid() * (logits - (on - off)[:, None] + weights)
        return (gated - F.softplus(logits)).sum() - size[1] * off.sum()

    ours = with_gradients(lambda: SF.gated_weights_kl(*tensors, log_probs), *tensors)
    return ours, with_gradients(theirs, *tensors)


@job("functional", "`kumaraswamy_sticks`", "PyTorch", (13, 5003), close(0.3))
def kumaraswamy_sticks(size: int) -> Pair:
    log_a, log_b = leaf(size, mean=3.0, std=0.1), leaf(size, std=0.1)

    def ours() -> Tensor:
        log_probs, kl = SF.kumaraswamy_sticks(log_a, log_b)
        return log_probs.mean() + kl

    def theirs() -> Tensor:  # It computes in float64, as fastsb does.
        a, b = log_a.double().exp(), log_b.double().exp()
        on = (torch.log1p(-(torch.rand_like(a) ** (1 / b))) / a).cumsum(0)
        kl = (1 / a - 1) * (EULER + (b + 1).digamma()) + log_a + log_b + 1 / b - 1
        return torch.stack([on, torch.log(-on.expm1())]).mean() + kl.sum()

    return with_gradients(ours, log_a, log_b), with_gradients(theirs, log_a, log_b)
