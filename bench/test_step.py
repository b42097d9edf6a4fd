"""A whole training step (sample, loss, KL, backward, AdamW), and whole fits."""

import math

import torch
import torch.nn.functional as F

import fastsb
import fastsb.functional as SF
from bench import workloads
from bench.contenders import DropoutTrainer, compile_step
from fastsb.datasets import load_uci
from fastsb.experiments import _eager
from fastsb.models import MLP
from fastsb.training import GaussianLikelihood, fit
from fastsb.training._run import Run
from fastsb.training._settings import Settings

ROWS, LR = 1000, 1e-5  # slow enough that the posterior, and so the work, stays as it is


def test_step(race, threads):
    model, likelihood = workloads.step_model(), GaussianLikelihood()
    x, y = torch.randn(128, 8), torch.randn(128, 1)
    stacks = {"loop": None, "batched": _eager.batched, "compiled": _eager.batched}
    trainers = {
        name: _eager.EagerTrainer(model, ROWS, workloads.SAMPLES, LR, stack)
        for name, stack in stacks.items()
    }
    compile_step(trainers["compiled"], deepest=8)

    # On the same masks all compute the same loss. Every depth is compiled on the way.
    stack = model.stack
    for depth in range(1, 10):
        z = torch.rand(workloads.SAMPLES, 16, 100).clamp(min=0.01)
        z = (z * (torch.arange(16) < depth)[:, None]).requires_grad_()
        h = F.leaky_relu(model.input(x))
        h = SF.masked_residual_stack(h, z, stack.weight, stack.bias, stack.gain, stack.shift)
        ours = likelihood(model.head(h), y) + fastsb.kl_loss(model, ROWS)
        for trainer in trainers.values():
            theirs = trainer.loss(x, y, z) + 0.5 * math.log(2 * math.pi)
            theirs.backward()
            assert torch.allclose(ours, theirs, rtol=1e-4)

    settings = Settings(
        epochs=1, batch_size=128, num_samples=workloads.SAMPLES, lr=LR, weight_decay=0.01
    )
    run = Run(model, likelihood, settings, rows=ROWS, seed=0)
    contenders = {name: lambda _, t=trainer: t.step(x, y) for name, trainer in trainers.items()}
    dropout = DropoutTrainer(8, width=100, layers=6, lr=LR)
    contenders["dropout"] = lambda _: dropout.step(x, y)
    contenders["fastsb"] = lambda _: run.step(x, y, LR)
    for contender in [*contenders.values()] * 10:
        contender(None)
    race("whole step", contenders, [range(20)] * 41)


def test_truncation(race, threads):
    """Default fits of Concrete's first split; "fastsb" is the one at K = 100."""
    x, y = ((v - v.mean(0)) / v.std(0) for v in load_uci("concrete")[:2])

    def default_fit(max_depth):
        def run(seed):
            torch.manual_seed(seed)
            history = fit(MLP(8, max_depth=max_depth), GaussianLikelihood(), x, y, progress=False)
            assert history.loss[-1] < 0

        return run

    race(
        "truncation",
        {"K = 10": default_fit(10), "fastsb": default_fit(100)},
        [[s] for s in range(7)],
    )
