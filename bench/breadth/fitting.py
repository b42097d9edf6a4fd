"""`fit` of each kind of model, from tensors and from loaders. The fits are short, so that their
fixed costs count."""

import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fastsb
from bench import jobs
from bench.breadth._models import DEPTH, SIZES, Size, opened
from bench.breadth._registry import Pair, close, job, within
from bench.jobs import Fitter
from bench.rivals import layers, lwta
from fastsb import training
from fastsb.experiments import _eager
from fastsb.models import MLP, ConvNet, LeNet5, LeNet300, create

ALIKE = within(0.4)  # nats


def epochs(size: Size) -> int:
    return 60 if size is SIZES[0] else 4


def mlp(size: Size, outputs: int) -> nn.Module:
    return MLP(size.features, outputs, width=size.width)


def transformer_blocks(size: Size, outputs: int) -> nn.Module:
    stack = fastsb.nn.AdaptiveDepthMLP(size.width, activation="gelu", layer_norm=True, norm=False)
    return nn.Sequential(
        nn.Linear(size.features, size.width), stack, nn.Linear(size.width, outputs)
    )


def plain_network(size: Size, outputs: int) -> nn.Module:
    first, second = nn.Linear(size.features, size.width), nn.Linear(size.width, size.width)
    return nn.Sequential(first, nn.ReLU(), second, nn.Tanh(), nn.Linear(size.width, outputs))


def with_hook(size: Size, outputs: int) -> nn.Module:
    model = transformer_blocks(size, outputs)
    model.register_forward_hook(lambda *_: None)
    return model


def baseline(method: str) -> Callable[[Size, int], nn.Module]:
    return lambda size, outputs: create(method, size.features, width=size.width, depth=DEPTH)


def fit_model(size: Size, build: Callable[..., nn.Module], likelihood: str = "Gaussian") -> Pair:
    x, y = size.data()
    y, outputs = jobs.targets_for(likelihood, y)
    model = opened(build(size, outputs))
    ours = Fitter(model, x, y, likelihood=likelihood, epochs=epochs(size), depth_search=False)
    ours.trained = model  # The rival takes the depth that both start with.
    return ours, ours.in_pytorch()


MODELS = {
    "`MLP`": mlp,
    "A stack with GELU and layer norm": transformer_blocks,
    "The same with a hook": with_hook,
    "A network without fastsb's layers": plain_network,
    "Blocks of one's own": lambda size, _: jobs.own_blocks(size.features, size.width),
    "A model that branches": lambda size, _: jobs.Branching(size.features, size.width),
    "MC dropout": baseline("mc_dropout"),
    "Stochastic depth": baseline("stochastic_depth"),
    "BAL": baseline("bal"),
    "DUN": baseline("dun"),
    "A deep ensemble": baseline("ensemble"),
}
for title, build in MODELS.items():
    job("`fit`", title, "PyTorch", SIZES, ALIKE, build=build)(fit_model)
for name in ("Categorical", "Bernoulli", "Heteroscedastic"):
    title = f"`MLP` with `{name}Likelihood`"
    job("`fit`", title, "PyTorch", SIZES, ALIKE, build=mlp, likelihood=name)(fit_model)
# Their KL terms, which the rival is spared, can outweigh the likelihood.
for title, method in (("Concrete dropout", "concrete_dropout"), ("IBP dropout", "ibp_dropout")):
    job("`fit`", title, "PyTorch", SIZES, within(1.5), build=baseline(method))(fit_model)


@job("`fit`", "`MLP` with the depth search", "PyTorch, given the depth", SIZES, ALIKE)
def fit_with_search(size: Size) -> Pair:
    ours = Fitter(mlp(size, 1), *size.data(), epochs=2 * epochs(size))
    return ours, ours.in_pytorch()


@job("`fit`", "`MLP` with validation and a checkpoint", "PyTorch", SIZES, ALIKE)
def fit_with_validation(size: Size) -> Pair:
    model, (x, y) = opened(mlp(size, 1)), size.data()
    held_out = x[::5].clone(), y[::5].clone()
    options = {"validation": held_out, "checkpoint": "run", "depth_search": False}
    fitter = Fitter(model, x, y, epochs=epochs(size), **options)

    def ours() -> float:
        Path("run").unlink(missing_ok=True)
        return fitter()

    start, batches = layers.Objective(layers.plain(model)), layers.ShuffledBatches(x, y)

    def theirs() -> float:
        objective = copy.deepcopy(start)

        @torch.no_grad()
        def validate() -> None:  # `fit` scores 16 structures, and this 15.
            float(sum(objective(*held_out) for _ in range(3)))

        options = {"epochs": epochs(size), "after_epoch": validate}
        loss = layers.train(objective, objective.parameters(), batches, **options)
        torch.save(objective.state_dict(), "theirs.pt")
        return loss

    return ours, theirs


class Laplace(training.Likelihood):
    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -(outputs - y).abs().sum(-1)


@job("`fit`", "`MLP` with a likelihood of one's own", "PyTorch", SIZES, ALIKE)
def fit_own_likelihood(size: Size) -> Pair:
    start, (x, y) = opened(mlp(size, 1)), size.data()
    plain_start, batches = layers.plain(start), layers.ShuffledBatches(x, y)
    options = {"epochs": epochs(size), "depth_search": False, "progress": False}

    def theirs() -> float:
        model = copy.deepcopy(plain_start)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            return (model(x[:, None]) - y[:, None]).abs().mean()

        return layers.train(loss, model.parameters(), batches, epochs=epochs(size))

    return lambda: training.fit(copy.deepcopy(start), Laplace(), x, y, **options).loss[-1], theirs


class Rows(IterableDataset):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.x, self.y, strict=True)


@job("loader", "`fit` from a `DataLoader`", "PyTorch", SIZES, ALIKE, kind=TensorDataset)
@job("loader", "`fit` from a `Dataset`", "PyTorch", SIZES, ALIKE, kind=TensorDataset, bare=True)
@job("loader", "`fit` from an `IterableDataset`", "PyTorch", SIZES, ALIKE, kind=Rows, bare=True)
def fit_from_loader(size: Size, kind: type, bare: bool = False) -> Pair:
    dataset, model = kind(*size.data()), opened(mlp(size, 1))
    loader = DataLoader(dataset, 107, shuffle=kind is TensorDataset)
    options = {"epochs": epochs(size), "batch_size": 107, "depth_search": False}
    ours = Fitter(model, dataset if bare else loader, **options)
    return ours, layers.fitter(layers.Objective(layers.plain(model)), loader, epochs=epochs(size))


IMAGE_OPTIONS = {"likelihood": "Categorical", "epochs": 1, "lr": 1e-7, "dataset_size": 50_000}


@job("`fit`", "`LeNet300`", "PyTorch", (13, 397), close(0.1), kind=LeNet300, steps=20)
@job("`fit`", "`LeNet5`", "PyTorch", (13, 173), close(0.1), kind=LeNet5, steps=5)
def fit_competing(batch_size: int, kind: type[nn.Module], steps: int) -> Pair:
    model, (x, y) = kind(), jobs.images(batch_size * steps)
    schedules = {"temperature": (0.7, 0.7), "kl_weight": 1.0, "kl_warmup": 0.0}
    fitter = Fitter(model, x, y, batch_size=batch_size, **schedules, **IMAGE_OPTIONS)
    batches = layers.ShuffledBatches(x, y, batch_size)
    scalars = torch.tensor(0.7), torch.tensor(1 / 50_000)

    def theirs() -> float:
        eager = lwta.Eager(model)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            return eager(x.to(memory_format=torch.channels_last), y, *scalars)

        return layers.train(loss, eager.parameters(), batches, epochs=1, lr=1e-7)

    return lambda: fitter() + fitter.history.winner_kl[-1] / 50_000, theirs


@job("`fit`", "`ConvNet`", "PyTorch", ((13, 11), (43, 45)), within(0.2))
def fit_convnet(size: tuple[int, int]) -> Pair:
    (batch_size, width), steps = size, 4
    model, (x, y) = opened(ConvNet(width=width, max_depth=DEPTH)), jobs.images(batch_size * steps)
    ours = Fitter(model, x, y, batch_size=batch_size, depth_search=False, **IMAGE_OPTIONS)

    def theirs(stack: _eager.Stack | None, layout: torch.memory_format, rows: int) -> float:
        options = {"rows": 50_000, "num_samples": layers.SAMPLES, "lr": 1e-7, "stack": stack}
        trainer = _eager.EagerImageTrainer(model, layout=layout, **options)
        for layer in trainer.layers:
            layer[0].data = layer[0].data.contiguous(memory_format=layout)
        parameters = [p for group in trainer.optimizer.param_groups for p in group["params"]]
        batches = layers.ShuffledBatches(x[:rows], y[:rows], batch_size)
        return layers.train(trainer.loss, parameters, batches, epochs=1, lr=1e-7)

    forms = [(stack, layout) for stack in (None, _eager.conv_batched) for layout in jobs.LAYOUTS]
    best = jobs.fastest(functools.partial(theirs, *form, rows=batch_size) for form in forms)
    return ours, functools.partial(best, rows=len(x))


@job("`fit`", "A converted network", "PyTorch, without gates", SIZES, ALIKE)
def fit_converted(size: Size) -> Pair:
    model, (x, y) = plain_network(size, 1), size.data()
    ours = Fitter(fastsb.convert(model, x[:8], max_flops=0.5), x, y, epochs=epochs(size))
    objective, batches = layers.Objective(layers.plain(model)), layers.ShuffledBatches(x, y)
    return ours, layers.fitter(objective, batches, epochs=epochs(size), lr=0.002)
