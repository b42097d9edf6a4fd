"""What several jobs share: their description, timed steps, and comparisons with the reference."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastsb
from bench.gpu.contenders import WARM_UP_CALLS, FixedDepthLoss
from bench.gpu.settings import Settings
from bench.gpu.timing import Contender, check_at_most, check_close
from fastsb.training import Likelihood

FASTSB, FASTSB_WITHOUT_GRAPH = "fastsb", "fastsb without graph"
# The values of `fit`'s `cuda_graph` in those two columns.
CUDA_GRAPH = {FASTSB: None, FASTSB_WITHOUT_GRAPH: False}
REFERENCE_DRAWS = 40


class Job(NamedTuple):
    """A row of the table.

    Attributes:
        build: build(column, form, settings) returns a contender.
        forms: For each column, the ways in which its contender is written. The fastest is shown.
        same_work: Whether the rivals do the same job as a good user would write it, so that the
            ratio of the times is a speed-up.
    """

    name: str
    build: Callable[[str, str, Settings], Contender]
    forms: Mapping[str, Sequence[str]]
    same_work: bool = True


def repeated(
    new_step: Callable[[], Callable[[], Tensor]], verify: Callable[[list], None], count: int
) -> Contender:
    """Return a contender that makes `count` calls. Each warm-up asks for a new step to call."""
    step: Callable[[], Tensor]

    def warm_up() -> None:
        nonlocal step
        step = new_step()
        for _ in range(min(count, 2 * WARM_UP_CALLS)):
            step()

    # A CUDA graph overwrites its result, so every contender's is copied.
    return Contender(warm_up, lambda: [step().clone() for _ in range(count)], verify, count)


def check_mean_loss(losses: Sequence[Tensor], expected: Tensor) -> None:
    """Each contender draws its own noise, so the losses agree only in the mean."""
    got = torch.stack(list(losses))
    standard_error = expected.std() * (1 / len(got) + 1 / len(expected)) ** 0.5
    # The second term allows for TF32, where the noise is small.
    limit = 6 * standard_error + 2e-3 * expected.mean().abs()
    gap = (got.mean() - expected.mean()).abs()
    check_at_most("the mean loss's distance from the reference's", float(gap), float(limit))


def check_against_reference(
    loss: FixedDepthLoss, model: nn.Module, likelihood: Likelihood, x: Tensor, y: Tensor
) -> None:
    """Compare a rival's loss and first gradient with those of `model` under the same masks."""
    noise = loss.draw_noise()
    masks, model = loss.masks(*noise).detach(), copy.deepcopy(model)
    masks = F.pad(masks, (0, 0, 0, len(model.stack.weight) - masks.shape[1]))
    model.stack.sticks.register_forward_hook(lambda *_: masks)
    with fastsb.backend("reference"):
        expected = likelihood(model(x, len(masks)), y) + fastsb.kl_loss(model, loss.eager.rows)
        expected.backward()
    got = loss.given_noise(x, y, *noise)
    (gradient,) = torch.autograd.grad(got, loss.parameters[0])
    # The rivals' Gaussian likelihood leaves out its constant.
    constant = y.is_floating_point() * math.log(2 * math.pi) / 2
    check_close("the loss", got + constant, expected, 5e-3)
    # Under TF32, pre-activations near the LeakyReLU's kink may change sides.
    check_close("the input layer's gradient", gradient, model.input.weight.grad, 0.1)
