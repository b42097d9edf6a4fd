"""Sampling, predictive distributions, their calibration, and plots."""

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

import fastsb
from bench.breadth._models import SIZES, Size, trained_mlp
from bench.breadth._registry import Pair, close, job, with_gradients, within
from bench.rivals import inference
from fastsb import training

SAMPLES, CLASSES = 47, 7
DRAWS = (11, 37), (47, 5003)  # samples and rows


@job("module", "`sample` of an `MLP`", "PyTorch", SIZES, close(0.1))
@job("module", "`sample` of an `nn.Sequential`", "PyTorch", SIZES, close(0.1), whole=False)
def sample(size: Size, whole: bool = True) -> Pair:
    mlp, _, x, _ = trained_mlp(size)
    model = mlp if whole else nn.Sequential(mlp.input, nn.LeakyReLU(), mlp.stack, mlp.head)
    return (
        lambda: fastsb.sample(model, x, SAMPLES).mean(0),
        lambda: inference.sample(mlp, x, SAMPLES).mean(0),
    )


@job("module", "`predict` of class probabilities", "PyTorch", SIZES, close(0.1))
def predict_classes(size: Size) -> Pair:
    model, likelihood, x, _ = trained_mlp(size, CLASSES)
    return (
        lambda: training.predict(model, likelihood, x, num_samples=SAMPLES).probs,
        lambda: inference.sample(model, x, SAMPLES).softmax(2).mean(0),
    )


@job("module", "`predict` of separate labels", "PyTorch", SIZES, close(0.1))
def predict_labels(size: Size) -> Pair:
    (model, _, x, _), likelihood = trained_mlp(size, CLASSES), training.BernoulliLikelihood()
    return (
        lambda: training.predict(model, likelihood, x, num_samples=SAMPLES).probs,
        lambda: inference.sample(model, x, SAMPLES).sigmoid().mean(0),
    )


@job("module", "`predict` of means and deviations", "PyTorch", SIZES, close(0.1))
def predict_numbers(size: Size) -> Pair:
    model, likelihood, x, _ = trained_mlp(size)

    def ours() -> tuple[Tensor, Tensor]:
        mixture = training.predict(model, likelihood, x, num_samples=SAMPLES)
        return mixture.mean, mixture.stddev

    def theirs() -> tuple[Tensor, Tensor]:
        draws = inference.sample(model, x, SAMPLES)[..., 0]
        mean = draws.mean(0)
        return mean, ((draws - mean).square().mean(0) + (2 * likelihood.log_scale).exp()).sqrt()

    return ours, theirs


def gaussian_draws(size: tuple[int, int]) -> tuple[Tensor, Tensor, training.GaussianMixture]:
    """Return means (S, B), targets, and their mixture with a scale of 1."""
    y = torch.randn(size[1])
    means = y + torch.randn(size[1]) + 0.4 * torch.randn(size)
    return means, y, training.GaussianMixture(means, torch.tensor(1.0))


@job("module", "`GaussianMixture.interval`", "PyTorch, Newton's method", DRAWS)
def interval(size: tuple[int, int]) -> Pair:
    means, _, mixture = gaussian_draws(size)
    levels = torch.tensor([[0.05], [0.95]])

    def theirs() -> Tensor:
        ends = means.mean(0) + (means.var(0) + 1).sqrt() * torch.special.ndtri(levels)
        for _ in range(3):
            z = ends[:, None] - means
            density = (-0.5 * z.square()).exp().mean(1) / math.sqrt(2 * math.pi)
            ends = ends - (torch.special.ndtr(z).mean(1) - levels) / density
        return ends

    return mixture.interval, theirs


@job("module", "`GaussianMixture.log_prob`", "PyTorch", DRAWS)
def log_prob(size: tuple[int, int]) -> Pair:
    means, y, mixture = gaussian_draws(size)

    def theirs() -> Tensor:
        each = torch.distributions.Normal(means, mixture.scale, validate_args=False).log_prob(y)
        return each.logsumexp(0) - math.log(len(means))

    return lambda: mixture.log_prob(y), theirs


@job("module", "`GaussianMixture.entropy`", "PyTorch, the same rule", ((11, 37), (23, 1013)))
def entropy(size: tuple[int, int]) -> Pair:
    means, _, mixture = gaussian_draws(size)
    nodes, weights = (torch.tensor(v).float() for v in np.polynomial.hermite_e.hermegauss(24))

    def theirs() -> Tensor:
        total = 0
        for component in means:
            z = component + nodes[:, None, None] - means
            total = total - weights @ (-0.5 * z.square()).logsumexp(1) / weights.sum()
        return total / len(means) + math.log(len(means)) + 0.5 * math.log(2 * math.pi)

    return mixture.entropy, theirs


@job("module", "`GaussianLikelihood` as a loss", "PyTorch", DRAWS)
def gaussian_loss(size: tuple[int, int]) -> Pair:
    likelihood, y = training.GaussianLikelihood(), torch.randn(size[1], 1)
    draws, log_scale = torch.randn(*size, 1, requires_grad=True), likelihood.log_scale

    def theirs() -> Tensor:
        error = F.mse_loss(draws, y.expand_as(draws))
        return 0.5 * error * (-2 * log_scale).exp() + log_scale + 0.5 * math.log(2 * math.pi)

    ours = with_gradients(lambda: likelihood(draws, y), draws, log_scale)
    return ours, with_gradients(theirs, draws, log_scale)


@job("module", "`GaussianLikelihood.calibrate`", "PyTorch and SciPy", DRAWS, within(1e-3))
@job(
    "module",
    "`CategoricalLikelihood.calibrate`",
    "PyTorch and SciPy",
    DRAWS,
    within(1e-2),
    classes=7,
)
def calibrate(size: tuple[int, int], classes: int = 0) -> Pair:
    (means, y, _), likelihood = gaussian_draws(size), training.GaussianLikelihood()
    draws = means[..., None]
    if classes:
        likelihood, logits = training.CategoricalLikelihood(), torch.randn(size[1], classes)
        y = torch.distributions.Categorical(logits=logits).sample()
        draws = 2 * logits + torch.randn(*size, classes)

    def ours() -> float:
        likelihood.calibrate(draws, y)
        return math.log(likelihood.temperature) if classes else likelihood.log_scale.item()

    def loss(log_scale: float) -> float:
        scale = math.exp(log_scale)
        if classes:
            return -float((draws / scale).softmax(2).mean(0)[range(len(y)), y].log().mean())
        return log_scale - float((-0.5 * ((means - y) / scale).square()).logsumexp(0).mean())

    return ours, lambda: minimize_scalar(loss, bounds=(-3, 3), options={"xatol": 1e-4}).x


def reliability(probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the summed confidences, the right answers and the rows in each of 15 bins."""
    confidence, right = probabilities.max(1), probabilities.argmax(1) == y
    bins = np.clip(np.ceil(confidence * 15).astype(int) - 1, 0, 14)
    return np.stack([np.bincount(bins, values, 15) for values in (confidence, right, None)])


@job("module", "`expected_calibration_error`", "NumPy", (211, 300_007))
def calibration_error(rows: int) -> Pair:
    probabilities, y = torch.randn(rows, CLASSES).softmax(1), torch.randint(CLASSES, (rows,))

    def theirs() -> float:
        confidence, right, _ = reliability(probabilities.numpy(), y.numpy())
        return np.abs(confidence - right).sum() / rows

    return lambda: training.expected_calibration_error(probabilities, y), theirs


def both_are_pictures(*paths: str) -> bool:
    return all(Path(path).read_bytes().startswith(b"\x89PNG") for path in paths)


@job("module", "`plot_reliability`", "Matplotlib", (211, 300_007), both_are_pictures)
def plot_reliability(rows: int) -> Pair:
    probabilities, y = torch.randn(rows, CLASSES).softmax(1), torch.randint(CLASSES, (rows,))
    like = fastsb.plot_reliability(probabilities, y)

    def theirs() -> str:
        confidence, right, count = reliability(probabilities.numpy(), y.numpy())
        figure = Figure(like.get_size_inches(), layout="constrained")
        stated, observed = np.stack([confidence, right])[:, count > 0] / count[count > 0]
        title = f"ECE {np.abs(confidence - right).sum() / rows:.2%}"
        axes = figure.add_subplot(xlabel="confidence", ylabel="accuracy", title=title)
        axes.plot([0, 1], [0, 1], ":", stated, observed, ".-")
        axes.bar(stated, count[count > 0] / rows, 0.03, label="share of the rows")
        axes.legend(frameon=False)
        figure.savefig("theirs.png", dpi=110)
        return "theirs.png"

    return lambda: fastsb.plot_reliability(probabilities, y, "ours.png") and "ours.png", theirs
