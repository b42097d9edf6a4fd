"""Whole fits of Friedman's first problem, whose noise is known: by `MLP` and by `SBRegressor`."""

import copy
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import fastsb
from bench.gpu.contenders import MODES, FixedDepthLoss, train, training_step
from bench.gpu.jobs._common import CUDA_GRAPH, FASTSB, Job, check_against_reference
from bench.gpu.settings import Settings
from bench.gpu.timing import Contender, check_at_most
from fastsb.estimators import _cross_fitting
from fastsb.experiments._eager import EagerTrainer
from fastsb.models import MLP
from fastsb.training import GaussianLikelihood, fit

_FEATURES, _LR = 8, 0.01
_NOISE = 0.2  # The targets are scaled to a standard deviation of about 1.
_EVERY_LAYER, _CUT_OFF = "every layer that is drawn", "cut off"


def _friedman(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(seed)
    x = generator.random((rows, _FEATURES))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:5] @ [10, 5]
    return (x - 0.5) * 12**0.5, (y - 14.4) / 5 + _NOISE * generator.standard_normal(rows)


def _mlp_fit(column: str, form: str, settings: Settings) -> Contender:
    rows, device = settings.fit_batches * settings.batch, settings.device
    x, y = (torch.tensor(v, dtype=torch.float32, device=device) for v in _friedman(rows, seed=0))
    y = y[:, None]
    untrained = MLP(_FEATURES, width=settings.width, max_depth=settings.max_depth).to(device)

    def fit_with_fastsb(epochs: int) -> Tensor:
        likelihood = GaussianLikelihood()
        fit(
            copy.deepcopy(untrained),
            likelihood,
            x,
            y,
            epochs=epochs,
            batch_size=settings.batch,
            num_samples=settings.samples,
            seed=0,
            progress=False,
            cuda_graph=CUDA_GRAPH[column],
        )
        return likelihood.log_scale.detach()

    def new_trainer() -> EagerTrainer:
        return EagerTrainer(untrained, rows, settings.samples, _LR)

    def fit_with_torch(epochs: int) -> Tensor:
        trainer, mode = new_trainer(), MODES[column]
        if form == _CUT_OFF:
            loss = FixedDepthLoss(trainer, mode, settings)
            step = mode.capture(training_step(loss, loss.parameters), settings)
        else:
            parameters = [*trainer.others, *(p for layer in trainer.layers for p in layer)]
            step = training_step(trainer.loss, parameters)
        train(step, x, y, epochs=epochs, batch=settings.batch, lr=_LR)
        return trainer.others[-1].detach()

    def verify(log_scale: Tensor) -> None:
        ratio = float(log_scale.exp()) / _NOISE
        ratio = max(ratio, 1 / ratio)
        check_at_most("the ratio of the learned and the true noise", ratio, settings.fit_tolerance)

    if column in MODES:
        loss = FixedDepthLoss(new_trainer(), MODES[column], settings)
        batch = x[: settings.batch].clone(), y[: settings.batch].clone()
        check_against_reference(loss, untrained, GaussianLikelihood().to(device), *batch)
    run = fit_with_torch if column in MODES else fit_with_fastsb
    return Contender(lambda: run(1), lambda: run(settings.fit_epochs), verify)


def _estimator_fit(column: str, form: str, settings: Settings) -> Contender:
    x, y = _friedman(settings.estimator_rows, seed=0)
    new_x, new_y = _friedman(settings.estimator_rows, seed=1)
    options = {"device": settings.device, "random_state": 0}
    if (
        settings.is_rehearsal
    ):  # In the interpreter, this time limit leaves only three training runs.
        options |= {"width": settings.width, "max_depth": 1, "time_limit": 1.0}

    def fit_on_kernels(*arguments: object, **keywords: object) -> object:
        with fastsb.backend("triton"):
            return fit(*arguments, **keywords)

    def run(steps: int) -> object:
        with ExitStack() as stack:
            if column != FASTSB or settings.is_rehearsal:
                stack.enter_context(fastsb.backend("reference"))
            if column == FASTSB and settings.is_rehearsal:
                # As on a GPU, the networks train on the kernels and predict without them.
                stack.enter_context(mock.patch.object(_cross_fitting, "fit", fit_on_kernels))
            return fastsb.SBRegressor(steps=steps, **options).fit(x, y)

    def verify(estimator: object) -> None:
        with fastsb.backend("reference"):
            error = np.sqrt(np.mean((estimator.predict(new_x) - new_y) ** 2))
        check_at_most("the error on new rows", error, settings.fit_tolerance * _NOISE)

    def warm_up() -> None:
        if settings.estimator_steps > 1:
            run(1)

    return Contender(warm_up, lambda: run(settings.estimator_steps), verify)


MLP_FIT = Job(
    "`fit` of `MLP`",
    _mlp_fit,
    dict.fromkeys(CUDA_GRAPH, ("",))
    | dict.fromkeys(MODES, (_CUT_OFF,))
    | {"eager": (_CUT_OFF, _EVERY_LAYER)},
)
ESTIMATOR_FIT = Job(
    "`SBRegressor(steps=150).fit`",
    _estimator_fit,
    {FASTSB: ("",), "eager": ("fastsb's reference backend",)},
    same_work=False,
)
