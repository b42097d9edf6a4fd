"""`fit` of dense models on Kin8nm: against JAX, against PyTorch, and against `MLP` itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bench import jobs
from bench.jobs import Fitter, assert_learn_alike, kin8nm, on_one_and_all_threads
from fastsb.models import MLP, create
from fastsb.nn import AdaptiveDepthMLP

EPOCHS = 35  # They make 1,995 steps.
SHORT_EPOCHS, WIDTH, DEPTH = 18, 96, 2


@on_one_and_all_threads
@pytest.mark.parametrize("width", [24, 96, 256])
def test_mlp(race, threads, worker, compiled, width):
    ours = Fitter(MLP(8, width=width), *kin8nm(), epochs=EPOCHS)
    contenders = {"fastsb": ours, "JAX": ours.in_jax(worker(threads))}
    if width == WIDTH and threads == 1:  # Each compilation takes as long as several races.
        contenders |= ours.best_pytorch(compiled)

    def on_one_thread():
        torch.set_num_threads(1)
        loss = ours()
        torch.set_num_threads(threads)
        return loss

    if threads > 1 and width >= WIDTH:  # In one race, the machine's drift cannot pass for scaling.
        contenders["Itself on one thread"] = on_one_thread
    job = f"`fit` of `MLP`, width {width}, depth {ours.depth}"
    assert_learn_alike(race("training", job, contenders, seconds=9))


@pytest.mark.parametrize(
    ("name", "build"),
    [("blocks of one's own", jobs.own_blocks), ("a model that branches", jobs.Branching)],
    ids=["blocks", "branches"],
)
def test_own_model(race, compiled, name, build):
    ours = Fitter(build(8, WIDTH), *kin8nm(), epochs=10)
    contenders = {"fastsb": ours} | ours.best_pytorch(compiled)
    job = f"`fit` of {name}, width {WIDTH}, depth {ours.depth}"
    assert_learn_alike(race("training", job, contenders), nats=0.3)


def sequential(outputs=1, stem_activation=nn.LeakyReLU, **options):
    stack = AdaptiveDepthMLP(WIDTH, DEPTH, **options)
    return nn.Sequential(nn.Linear(8, WIDTH), stem_activation(), stack, nn.Linear(WIDTH, outputs))


class Chain(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.stem, _, self.stack, self.head = sequential(outputs)

    def forward(self, x):
        return self.head(self.stack(F.silu(self.stem(x))))


def baseline(method):
    return lambda outputs: create(method, 8, outputs, width=WIDTH, depth=DEPTH)


# Each has a function from the number of outputs to the model, and a likelihood.
CHAINS = {
    "An `nn.Sequential`": (sequential, "Gaussian"),
    "A class of one's own": (Chain, "Gaussian"),
    "GELU": (lambda outputs: sequential(outputs, nn.GELU, activation="gelu"), "Gaussian"),
    "Layer norm": (lambda outputs: sequential(outputs, layer_norm=True), "Gaussian"),
    "`max_keep_rate=0.5`": (lambda outputs: sequential(outputs, max_keep_rate=0.5), "Gaussian"),
    "`CategoricalLikelihood`": (sequential, "Categorical"),
    "`BernoulliLikelihood`": (sequential, "Bernoulli"),
    "`HeteroscedasticLikelihood`": (sequential, "Heteroscedastic"),
    "MC dropout": (baseline("mc_dropout"), "Gaussian"),
    "Concrete dropout": (baseline("concrete_dropout"), "Gaussian"),
    "IBP dropout": (baseline("ibp_dropout"), "Gaussian"),
}


def reference_mlp():
    return Fitter(MLP(8, width=WIDTH, max_depth=DEPTH), *kin8nm(), epochs=SHORT_EPOCHS)


@pytest.mark.parametrize("name", CHAINS)
def test_chain(race, name):
    (build, likelihood), (x, y) = CHAINS[name], kin8nm()
    y, outputs = jobs.targets_for(likelihood, y)
    ours = Fitter(build(outputs), x, y, likelihood=likelihood, epochs=SHORT_EPOCHS)
    race("chains", name, {"fastsb": ours, "`MLP`": reference_mlp()})
    assert ours.history.loss[-1] < ours.history.loss[0] - 0.2


def test_loader(race):
    loader, mlp = DataLoader(TensorDataset(*kin8nm()), 128, shuffle=True), reference_mlp()

    def mlp_and_loader():
        assert sum(len(x) for _ in range(SHORT_EPOCHS) for x, _ in loader)
        return mlp()

    ours = Fitter(sequential(), loader, epochs=SHORT_EPOCHS)
    contenders = {"fastsb": ours, "`MLP` and the loader's own time": mlp_and_loader}
    assert_learn_alike(race("chains", "An `nn.Sequential` from a `DataLoader`", contenders))
