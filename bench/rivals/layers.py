"""Dense models in plain PyTorch: a copy of any model with fastsb's stacks replaced, and its fit.

A copy is given the depth and the keep rates, so it draws no sticks and has no KL term. It maps
rows (B, 1, features) to (B, S, outputs), and what precedes a stack runs once for all S samples.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.experiments import _eager
from fastsb.experiments._products import linear
from fastsb.models import ResidualNetwork, baselines
from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP, Ensemble

SAMPLES, LR, TEMPERATURE = 5, 0.01, 0.1  # These are the defaults of `fit` and of the stacks.
ACTIVATIONS = {"leaky_relu": F.leaky_relu_, "relu": F.relu_, "gelu": F.gelu, "silu": F.silu}


def relaxed_masks(logits: Tensor, *shape: int, temperature: float = TEMPERATURE) -> Tensor:
    return torch.sigmoid((logits + torch.rand(shape).logit(1e-7)) / temperature)


def keep_rates(stack: Any) -> Tensor:
    """Return the keep rates of the layers within an adaptive stack's depth."""
    return stack.sticks.keep_rates()[: max(stack.sticks.depth(), 1)].detach()


class Linear(nn.Module):
    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = source.weight, source.bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Layers(nn.Module):
    """The first `depth` layers of a stack, each with parameters of its own."""

    def __init__(self, source: Any, depth: int) -> None:
        super().__init__()
        self.width = source.weight.shape[1]
        scales = (source.gain, source.shift) if source.norm else (source.bias,) * 2
        packed = _eager.unpack(source.weight, source.bias, *scales)[:depth]
        for layer in packed if not source.norm else ():
            layer[2].requires_grad_(False).fill_(1)
            layer[3].requires_grad_(False).zero_()
        self.layers = nn.ModuleList(map(nn.ParameterList, packed))
        self.kind = _eager.Kind(ACTIVATIONS[source.activation], source.layer_norm, source.norm)

    def under_unit_masks(self, h: Tensor, masks: Tensor) -> Tensor:
        """`masks` are (S, depth, M), and are folded into the batch norms."""
        return _eager.batched(h.squeeze(1), masks, [[*layer] for layer in self.layers], self.kind)

    def branch(self, h: Tensor, layer: Iterable[Tensor]) -> Tensor:
        weight, bias, gain, shift = layer
        features, samples = self.kind.features(h.flatten(0, 1), weight, bias), h.shape[1]
        scales = (gain, shift) if samples == 1 else (gain.repeat(samples), shift.repeat(samples))
        return self.kind.scale(features.view(len(h), -1), *scales).view(h.shape)


class AdaptiveStack(Layers):
    def __init__(self, source: AdaptiveDepthMLP) -> None:
        super().__init__(source, len(rates := keep_rates(source)))
        self.logits = rates.logit(1e-7)[:, None]

    def forward(self, h: Tensor) -> Tensor:
        masks = relaxed_masks(self.logits, SAMPLES, len(self.logits), self.width)
        return self.under_unit_masks(h, masks)


class BaselineStack(Layers):
    """A baseline's layers under its kind of masks. The rates that it learns start at 0.9."""

    def __init__(self, source: baselines.FixedStack) -> None:
        super().__init__(source, source.depth)
        self.method = type(source)
        self.logits = nn.Parameter(torch.full((source.depth,), math.log(9)))

    def forward(self, h: Tensor) -> Tensor:
        depth = len(self.layers)
        if self.method is baselines.FixedStack:
            return self.under_unit_masks(h, torch.ones(1, depth, 1))
        if self.method is baselines.BAL:
            return self.under_unit_masks(h, relaxed_masks(self.logits[:, None], SAMPLES, depth, 1))
        if self.method is baselines.StochasticDepth:
            survival = 1 - torch.arange(1, depth + 1)[:, None] / (2 * depth)
            return self.under_unit_masks(h, (torch.rand(SAMPLES, depth, 1) < survival).float())
        for layer, logit in zip(self.layers, self.logits, strict=True):
            if self.method is baselines.MCDropout:
                masks = torch.rand(len(h), SAMPLES, self.width).lt_(0.9).div_(0.9)
            else:
                masks = relaxed_masks(logit, len(h), SAMPLES, self.width)
            if self.method is baselines.ConcreteDropout:
                masks = masks / logit.sigmoid()
            h = torch.addcmul(h, self.branch(h, layer), masks)
        return h


class Blocks(nn.Module):
    """An `AdaptiveDepth` of blocks that treat each row alone and add no residual themselves."""

    def __init__(self, source: AdaptiveDepth) -> None:
        super().__init__()
        self.logits = keep_rates(source).logit(1e-7)[:, None, None]
        self.blocks, self.width = _replaced(source.blocks[: len(self.logits)]), source.features

    def forward(self, h: Tensor) -> Tensor:
        masks = relaxed_masks(self.logits, len(self.blocks), SAMPLES, self.width)
        for block, z in zip(self.blocks, masks, strict=True):
            h = torch.addcmul(h, block(h), z)
        return h


class InputNorm(nn.Module):
    def __init__(self, source: nn.BatchNorm1d) -> None:
        super().__init__()
        self.norm = source

    def forward(self, h: Tensor) -> Tensor:
        return self.norm(h.squeeze(1))[:, None]


class Members(nn.Module):
    """A deep ensemble, with a member in the place of each sample."""

    def __init__(self, source: Ensemble) -> None:
        super().__init__()
        self.members = _replaced(source.members)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([member(x) for member in self.members], 1)


class Depths(nn.Module):
    """A DUN, with each depth in the place of a sample. The depths have equal weights."""

    def __init__(self, source: baselines.DUN) -> None:
        super().__init__()
        *stem, self.stack, self.head = _replaced(source.network)
        self.stem = nn.Sequential(*stem)

    def forward(self, x: Tensor) -> Tensor:
        states = [self.stem(x)]
        for layer in self.stack.layers:
            states.append(states[-1] + self.stack.branch(states[-1], layer))
        return self.head(torch.cat(states, 1))


def _replaced(module: nn.Module) -> nn.Module:
    if isinstance(module, ResidualNetwork):
        norm = [module.input_norm] if module.input_norm else []
        module = nn.Sequential(module.input, nn.LeakyReLU(), *norm, module.stack, module.head)
    for kind, plain in _PLAIN_FORMS.items():
        if isinstance(module, kind):
            return plain(module)
    for name, child in module.named_children():
        setattr(module, name, _replaced(child))
    return module


_PLAIN_FORMS: dict[type, Callable[[Any], nn.Module]] = {
    nn.Linear: Linear,
    nn.BatchNorm1d: InputNorm,
    AdaptiveDepthMLP: AdaptiveStack,
    AdaptiveDepth: Blocks,
    baselines.FixedStack: BaselineStack,
    Ensemble: Members,
    baselines.DUN: Depths,
}


def plain(model: nn.Module, trained: nn.Module | None = None) -> nn.Module:
    """Return a copy of `model` in plain PyTorch, with the depth and keep rates of `trained`."""
    model, state = copy.deepcopy(model), (trained or model).state_dict()
    model.load_state_dict({k: v for k, v in state.items() if "sticks." in k}, strict=False)
    return _replaced(model).train()


class Objective(nn.Module):
    """The mean negative log-likelihood of a `plain` model under the named likelihood."""

    def __init__(self, model: nn.Module, likelihood: str = "Gaussian") -> None:
        super().__init__()
        self.model, self.likelihood = model, likelihood
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        out, y = self.model(x[:, None]), y[:, None]
        if self.likelihood == "Categorical":
            return F.cross_entropy(out.flatten(0, 1), y.expand(out.shape[:2]).flatten())
        if self.likelihood == "Bernoulli":
            return F.binary_cross_entropy_with_logits(out, y.expand_as(out))
        constant = 0.5 * math.log(2 * math.pi)
        if self.likelihood == "Heteroscedastic":
            mean, raw = out.chunk(2, -1)
            scale = F.softplus(raw) + 1e-6
            return (0.5 * ((y - mean) / scale).square() + scale.log()).mean() + constant
        error = F.mse_loss(out, y.expand_as(out))
        return 0.5 * error * (-2 * self.log_scale).exp() + self.log_scale + constant


class ShuffledBatches:
    """Batches of one size, as many in an epoch as `fit` makes."""

    def __init__(self, x: Tensor, y: Tensor, batch_size: int = 128) -> None:
        self._tensors, self._count = (x, y), math.ceil(len(x) / batch_size)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        rows = len(self._tensors[0])
        for batch in torch.randperm(rows)[: rows - rows % self._count].view(self._count, -1):
            yield tuple(values.index_select(0, batch) for values in self._tensors)


def train(
    loss_of: Callable[[Tensor, Tensor], Tensor],
    parameters: Iterable[Tensor],
    batches: Any,
    *,
    epochs: int,
    lr: float = LR,
    after_epoch: Callable[[], None] = lambda: None,
) -> float:
    """Run `fit`'s cosine schedule with fused AdamW, and return the last epoch's mean loss."""
    learning = [parameter for parameter in parameters if parameter.requires_grad]
    optimizer = torch.optim.AdamW(_eager.decay_groups(learning), lr, fused=True)
    for epoch in range(epochs):
        losses = []
        for step, (x, y) in enumerate(batches):
            progress = (epoch + step / len(batches)) / epochs
            for group in optimizer.param_groups:
                group["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2
            optimizer.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        after_epoch()
    return float(torch.stack(losses).mean())


def fitter(
    objective: nn.Module,
    batches: Any,
    *,
    epochs: int,
    lr: float = LR,
    compiled: Callable[[nn.Module], Any] | None = None,
) -> Callable[[], float]:
    """Return a function that trains a copy of `objective` from its present weights.

    One step is taken here, so that compiling and the choice of products are not timed.
    """
    objective = copy.deepcopy(objective)
    start, loss_of = copy.deepcopy(objective.state_dict()), (compiled or (lambda f: f))(objective)
    loss_of(*next(iter(batches))).backward()

    def run() -> float:
        objective.load_state_dict(start)
        return train(loss_of, objective.parameters(), batches, epochs=epochs, lr=lr)

    return run


def jax_parameters(model: nn.Sequential) -> dict[str, Any]:
    """Return the weights of a `plain` linear layer, stack and head for `bench.rivals.jax_mlp`."""

    def arrays(tensors: Iterable[Tensor]) -> list[Any]:
        return [tensor.detach().numpy().T.copy() for tensor in tensors]

    return {
        "input": arrays(model[0].parameters()),
        "layers": [arrays(layer) for layer in model[-2].layers],
        "head": arrays(model[-1].parameters()),
        "log_scale": torch.zeros(()).numpy(),
    }
