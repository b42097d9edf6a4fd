"""Layers and networks in a loop of one's own: training passes, `eval()` calls and their helpers."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Beta, kl_divergence

import fastsb
from bench import jobs
from bench.breadth._models import DEPTH, SIZES, Size, opened, trained_mlp
from bench.breadth._registry import Pair, close, job, same_moments, with_gradients, within
from bench.breadth.functional import DENSE, IMAGES, SIGNALS, leaf, plain_convolutions
from bench.rivals import inference, layers, lwta
from fastsb.experiments import _eager
from fastsb.models import MLP, ConvNet, LeNet5, LeNet300

SAMPLES = layers.SAMPLES


def training_pass(model: nn.Module, x: Tensor, *arguments: object) -> Pair:
    return with_gradients(lambda: model(x, *arguments), x, *model.parameters())


@job("module", "`AdaptiveDepthMLP` in training", "PyTorch", DENSE, same_moments())
@job("module", "`AdaptiveDepth` in training", "PyTorch", DENSE, same_moments(), own_blocks=True)
def dense_stack(size: tuple[int, int], own_blocks: bool = False) -> Pair:
    h, width = leaf(*size), size[1]
    stack = opened(
        jobs.own_blocks(1, width)[1] if own_blocks else fastsb.nn.AdaptiveDepthMLP(width)
    )
    plain = layers.plain(stack)
    theirs = with_gradients(lambda: plain(h[:, None]).transpose(0, 1), h, *plain.parameters())
    return training_pass(stack, h, SAMPLES), theirs


@job("module", "`AdaptiveDepthConv2d` in training", "PyTorch", IMAGES, same_moments())
@job("module", "`AdaptiveDepthConv1d` in training", "PyTorch", SIGNALS, same_moments())
def convolution_stack(size: tuple[int, ...]) -> Pair:
    kind = fastsb.nn.AdaptiveDepthConv2d if len(size) == 4 else fastsb.nn.AdaptiveDepthConv1d
    h, stack = leaf(*size), opened(kind(size[1]))
    packed = [p[:DEPTH] for p in (stack.weight, stack.bias, stack.gain, stack.shift)]
    masks = stack.sticks(SAMPLES)[:, :DEPTH].detach()
    return training_pass(stack, h, SAMPLES), plain_convolutions(h, masks, packed)


@job("module", "`MaskedResidualLinear` in training", "PyTorch", DENSE)
def dense_layer(size: tuple[int, int]) -> Pair:
    h, mask = leaf(*size), (torch.rand(size[1]) < 0.8).float()
    layer = fastsb.nn.MaskedResidualLinear(size[1])
    tensors = layer.weight, layer.bias, layer.gain, layer.shift
    theirs = with_gradients(lambda: _eager.block(h, mask, tensors), h, *tensors)
    return training_pass(layer, h, mask), theirs


LWTA_DENSE, LWTA_IMAGES = ((37, 23), (611, 302)), ((3, 6, 10, 14), (21, 38, 20, 24))


@job("module", "`LWTALinear` and `kl_loss` in training", "PyTorch", LWTA_DENSE, same_moments())
# The small layer has three gates, and the mean of its output varies by a tenth between draws.
@job("module", "`LWTAConv2d` and `kl_loss` in training", "PyTorch", LWTA_IMAGES, same_moments(), 32)
def competing_layer(size: tuple[int, ...]) -> Pair:
    x, inputs, temperature = leaf(*size), size[1], torch.tensor(0.67)
    layer = fastsb.nn.LWTALinear(inputs, 2 * inputs)
    if len(size) == 4:
        x = x.detach().to(memory_format=torch.channels_last).requires_grad_()
        layer = fastsb.nn.LWTAConv2d(inputs, inputs, 3)
    plain = lwta.Layer(layer, slice(None))

    def ours() -> Tensor:
        out = layer(x) if len(size) == 2 else F.max_pool2d(layer(x), 2)
        return out + fastsb.kl_loss(layer, 10**9)

    def theirs() -> Tensor:
        out, kl = plain(x, temperature)
        return out + kl / 10**9

    return (
        with_gradients(ours, x, *layer.parameters()),
        with_gradients(theirs, x, *plain.parameters()),
    )


@job("module", "`kl_loss` of stacks", "`torch.distributions`", (1, 13))
def kl_loss(stacks: int) -> Pair:
    model = nn.Sequential(*(fastsb.nn.AdaptiveDepthMLP(9, 11) for _ in range(stacks)))
    logs = [[stack.sticks.log_a for stack in model], [stack.sticks.log_b for stack in model]]
    prior = Beta(torch.tensor(1.1), torch.tensor(2.0))

    def theirs() -> Tensor:
        posterior = Beta(*(torch.cat(values).exp() for values in logs), validate_args=False)
        return kl_divergence(posterior, prior).sum() / 1000

    ours = with_gradients(lambda: fastsb.kl_loss(model, 1000), *logs[0], *logs[1])
    return ours, with_gradients(theirs, *logs[0], *logs[1])


@job("module", "A loop with `DepthScheduler` and torch's AdamW", "PyTorch", SIZES, within(0.5))
def own_loop(size: Size) -> Pair:
    start, (x, y) = MLP(size.features, width=size.width), size.data()
    batches, epochs = layers.ShuffledBatches(x, y), 1 + 7000 // size.rows

    def ours() -> float:
        model = copy.deepcopy(start)
        optimizer = torch.optim.AdamW(fastsb.parameter_groups(model, lr=0.01), fused=True)
        scheduler = fastsb.DepthScheduler(
            model,
            lambda: (model(x[:128]) - y[:128]).square()[:, 0],
            total_steps=epochs * len(batches),
            dataset_size=len(x),
        )
        for _ in range(epochs):
            for inputs, targets in batches:
                optimizer.zero_grad()
                error = (model(inputs, SAMPLES) - targets).square().mean()
                (error + fastsb.kl_loss(model, len(x))).backward()
                optimizer.step()
                scheduler.step()
        return error.item()

    plain_start = layers.plain(opened(copy.deepcopy(start)))

    def theirs() -> float:
        model = copy.deepcopy(plain_start)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            return (model(x[:, None]) - y[:, None]).square().mean()

        return layers.train(loss, model.parameters(), batches, epochs=epochs)

    return ours, theirs


@job("module", "`eval()` of an `MLP`", "PyTorch, folded", SIZES, close(0.05))
@job("module", "`eval()` of an `nn.Sequential`", "PyTorch, folded", SIZES, close(0.05), whole=False)
def dense_eval(size: Size, whole: bool = True) -> Pair:
    model, _, x, _ = trained_mlp(size)
    plain, x = inference.tuned(model), x[: 3 if size is SIZES[0] else None]
    if not whole:
        model = nn.Sequential(model.input, nn.LeakyReLU(), model.stack, model.head).eval()
    return torch.no_grad()(lambda: model(x)), torch.no_grad()(lambda: plain(x))


@job("module", "`eval()` of `AdaptiveDepth`", "PyTorch", DENSE)
def blocks_eval(size: tuple[int, int]) -> Pair:
    x, stack = torch.randn(size), opened(jobs.own_blocks(1, size[1])[1]).eval()
    blocks, rates = layers.plain(stack).blocks, layers.keep_rates(stack).tolist()

    def theirs(h: Tensor) -> Tensor:
        for block, rate in zip(blocks, rates, strict=True):
            h = h.add(block(h), alpha=rate)
        return h

    return torch.no_grad()(lambda: stack(x)), torch.no_grad()(lambda: theirs(x))


@job("module", "`eval()` of `LeNet300`", "PyTorch, folded", (3, 1013), close(0.01), kind=LeNet300)
@job("module", "`eval()` of `LeNet5`", "PyTorch, folded", (3, 211), close(0.01), kind=LeNet5)
def competing_eval(rows: int, kind: type[nn.Module]) -> Pair:
    model, (x, _) = kind().eval(), jobs.images(rows)
    plain = lwta.predictor(model)
    return torch.no_grad()(lambda: model(x)), torch.no_grad()(lambda: plain(x))


CONVNETS = (3, 11), (53, 45)  # images and width


@job("module", "`eval()` of `ConvNet`", "PyTorch", CONVNETS, close(0.02), samples=None)
@job("module", "`sample` of `ConvNet`", "PyTorch", CONVNETS, close(0.02), samples=11)
def convnet_eval(size: tuple[int, int], samples: int | None) -> Pair:
    model, (x, _) = opened(ConvNet(width=size[1])), jobs.images(size[0])
    model(x, SAMPLES)  # This sets the running statistics.
    masks = model.eval().stack.sticks(samples)[:, :DEPTH].detach()
    masks = F.pad(masks, (0, 0, 0, model.stack.max_depth - DEPTH))

    @torch.no_grad()
    def ours() -> Tensor:
        draws = model(x)[None] if samples is None else fastsb.sample(model, x, samples)
        return draws.softmax(2).mean(0)

    forms = [
        lambda at=layout: _eager.predict_images(model, x, masks, at) for layout in jobs.LAYOUTS
    ]
    return ours, jobs.fastest(forms)


@job("module", "`summary`", "NumPy", (1, 13), close(0.1))
def summary(stacks: int) -> Pair:
    model = opened(nn.Sequential(*(fastsb.nn.AdaptiveDepthMLP(9, 11) for _ in range(stacks))))

    def depth_posterior(sticks: fastsb.nn.Sticks) -> np.ndarray:
        a, b = (value.detach().exp().numpy() for value in (sticks.log_a, sticks.log_b))
        rates = np.random.default_rng(0).beta(a, b, (2000, len(a))).cumprod(1)
        return np.bincount((rates >= 0.05).sum(1), minlength=len(a) + 1) / 2000

    return (
        lambda: [stack.depth_posterior for stack in fastsb.summary(model).stacks],
        lambda: [depth_posterior(stack.sticks) for stack in model],
    )
