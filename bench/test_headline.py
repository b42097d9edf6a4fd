"""Whole jobs on trained models: fits of an `MLP`, and a `ConvNet`'s training and sampling."""

import copy
import math

import pytest
import torch

import fastsb
from bench import trained, workloads
from bench.contenders import DropoutTrainer, compile_step, compiled, fastest, train
from fastsb.experiments import _eager
from fastsb.models import MLP
from fastsb.nn import drawing_from
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, Run, Settings, fit

BATCH, SAMPLES, LR = 128, 5, 0.01  # the defaults of `fit`
LAYOUTS = torch.contiguous_format, torch.channels_last


@pytest.mark.parametrize("width", [100, 20])
def test_fit(race, threads, width):
    # Whole batches, so that nothing is compiled for a second shape.
    x, y = (t[: len(t) // BATCH * BATCH] for t in trained.kin8nm())
    epochs, models, trainers = math.ceil(3000 / (len(x) // BATCH)), {}, {}

    def new(seed):
        torch.manual_seed(seed)
        return MLP(8, width=width)

    def ours(seed):
        models[seed] = new(seed), GaussianLikelihood()
        fit(*models[seed], x, y, seed=seed, progress=False)

    def paper(seed):
        models["paper"] = new(seed), GaussianLikelihood()
        fit(*models["paper"], x, y, seed=seed, progress=False, depth_search=False)

    def theirs(name, build):
        def run(seed):
            trainers[name] = build(seed)
            train(trainers[name], x, y, epochs=epochs, batch_size=BATCH, lr=LR)

        return run

    def same_model(seed, stack=_eager.batched):
        return _eager.EagerTrainer(new(seed), len(x), SAMPLES, LR, stack)

    ours(0)
    depth = models[0][0].stack.sticks.depth()
    builders = {"dropout": lambda _: DropoutTrainer(8, width=width, layers=depth, lr=LR)}
    if width == 100:
        builders |= {"loop": lambda seed: same_model(seed, None), "batched": same_model}
        builders["compiled"] = lambda seed: compile_step(same_model(seed), deepest=7)
        warm = builders["compiled"](0)
        for layers in range(1, 8):
            masks = torch.rand(SAMPLES, 16, width).clamp(min=0.1).requires_grad_()
            warm._nll(x[:BATCH], y[:BATCH], masks * 1, [layers]).backward()
        warm.step(x[:BATCH], y[:BATCH])
    contenders = {name: theirs(name, build) for name, build in builders.items()}
    race(
        f"fit, width {width}",
        contenders | {"paper": paper, "fastsb": ours},
        [[0], [1]],
        depth=depth,
    )

    # The same model learns the same: its noise scale is about its error on these rows.
    scale = models["paper"][1].log_scale.item()
    for name in trainers.keys() - {"dropout"}:
        assert abs(trainers[name].others[-1].item() - scale) < 0.15, name


def draws_of(model, seed, samples):
    """The masks that a call under this seed draws."""
    with torch.no_grad(), drawing_from(torch.Generator().manual_seed(seed)):
        return model.stack.sticks(samples)


def test_convnet_step(race, threads):
    model, likelihood = trained.image_model("ConvNet").train(), CategoricalLikelihood()
    (x, y), rows, lr = (t[:BATCH] for t in trained.mnist()), trained.IMAGES, 1e-9
    seeds = [[2 * i, 2 * i + 1] for i in range(5)]
    masks = {seed: draws_of(model, seed, SAMPLES) for pair in seeds for seed in pair}

    def ours():
        settings = Settings(epochs=1, batch_size=BATCH, num_samples=SAMPLES, lr=lr)
        run = Run(copy.deepcopy(model), likelihood, settings, rows=rows, seed=0)

        def step(seed):
            run.generators.for_layers.manual_seed(seed)
            return run.step(x, y, lr)

        return step

    def theirs(stack, layout, prepare=lambda trainer: trainer):
        options = {"rows": rows, "num_samples": SAMPLES, "lr": lr, "stack": stack}
        trainer = prepare(_eager.EagerImageTrainer(model, layout=layout, **options))
        for layer in trainer.layers:
            layer[0].data = layer[0].data.contiguous(memory_format=layout)

        def step(seed):
            trainer.step(x, y, masks[seed].clone().requires_grad_())

        step.trainer, step.layout = trainer, layout
        return step

    contenders = {
        name: fastest((theirs(stack, layout) for layout in LAYOUTS), 0)
        for name, stack in (("loop", None), ("batched", _eager.conv_batched))
    }
    contenders["compiled"] = theirs(
        _eager.conv_batched, contenders["batched"].layout, lambda t: compile_step(t, deepest=10)
    )
    for seed in {max(workloads.depths(z)): seed for seed, z in masks.items()}.values():
        contenders["compiled"](seed)
    expected = ours()(0)
    for step in contenders.values():
        loss = step.trainer.loss(x, y, masks[0].clone().requires_grad_())
        assert loss.item() == pytest.approx(expected, rel=1e-3)
    peak = {name: workloads.peak_bytes(step, 0) for name, step in contenders.items()}
    peak["fastsb"] = workloads.peak_bytes(ours(), 0)
    rates = model.stack.sticks.keep_rates().tolist()
    race("ConvNet step", contenders | {"fastsb": ours()}, seeds, peak_bytes=peak, keep_rates=rates)


def test_convnet_sample(race, threads):
    model, x = trained.image_model("ConvNet").eval(), trained.mnist()[0][:256]

    def ours(seed):
        return fastsb.sample(model, x, 32, seed=seed).softmax(2).mean(0)

    def theirs(layout, chunk, **options):
        def run(seed):
            masks = draws_of(model, seed, 32)
            parts = (
                _eager.predict_images(model, p, masks, layout, **options) for p in x.split(chunk)
            )
            return torch.cat([*parts])

        run.settings = layout, chunk
        return run

    loop = fastest((theirs(layout, chunk) for layout in LAYOUTS for chunk in (16, 64)), 0)
    fused = theirs(*loop.settings, add_branch=compiled(_eager._add_branch, fullgraph=True))
    contenders = {"loop": loop, "compiled": fused, "fastsb": ours}
    torch.testing.assert_close([fused(0), loop(0)], [ours(0)] * 2, atol=1e-4, rtol=1e-3)
    peak = {name: workloads.peak_bytes(run, 0) for name, run in contenders.items()}
    race("ConvNet sample", contenders, [[seed] for seed in range(3)], peak_bytes=peak)
