"""Bad input is refused with a message that names it."""

import pytest
import torch

import fastsb
import fastsb.functional as SF
from tests.helpers import fresh_stats, stack_inputs

NAMES = ["h", "masks", "weight", "bias", "gain", "shift"]
MEAN, VAR, COUNT = fresh_stats(3, 21)
ONES = torch.ones(3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("spoil", "error", "word"),
    [
        (lambda t: t[..., :-1], ValueError, "shape"),
        (lambda t: t[None, None], ValueError, "shape"),
        (lambda t: t.long(), TypeError, "int64"),
        (lambda t: t.double(), TypeError, "float64"),
        (lambda t: t.to("meta"), ValueError, "meta"),
        (lambda t: t.numpy(), TypeError, "ndarray"),
        (lambda t: t.to_sparse(), TypeError, "sparse"),
    ],
    ids=["short", "axes", "integer", "dtype", "device", "numpy", "sparse"],
)
def test_stack_tensors(name, spoil, error, word):
    inputs = dict(zip(NAMES, stack_inputs(), strict=True))
    with pytest.raises(error, match=word) as caught:
        SF.masked_residual_stack(**{**inputs, name: spoil(inputs[name])})
    assert name in str(caught.value).split()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h": torch.randn(2, 19, 21)}, "as many samples"),
        ({"masks": torch.rand(3, 3, 18, 21)}, "B = 19"),
        ({"cutoff": -1.0}, "cutoff"),
        ({"cutoff": float("nan")}, "cutoff"),
        ({"negative_slope": "0.1"}, "negative_slope"),
        ({"running_stats": (MEAN, VAR)}, "mean, var, count"),
        ({"running_stats": (MEAN, VAR, COUNT.int())}, "int64"),
        ({"running_stats": (MEAN[:2], VAR, COUNT)}, "running_stats must have shape"),
        ({"running_stats": (MEAN[0].expand(3, -1), VAR, COUNT)}, "contiguous"),
        ({"running_stats": (MEAN, VAR, COUNT), "norm": False}, "norm=False"),
    ],
)
def test_stack_settings(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SF.masked_residual_stack(**{**dict(zip(NAMES, stack_inputs(), strict=True)), **change})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SF.concrete_bernoulli(ONES, 0.0), "temperature must be positive"),
        (lambda: SF.concrete_bernoulli(ONES, float("nan")), "temperature"),
        (lambda: SF.concrete_bernoulli(ONES.long(), 0.1), "logits"),
        (lambda: SF.concrete_bernoulli(ONES, 0.1, num_samples=0), "num_samples"),
        (lambda: SF.concrete_bernoulli(ONES, 0.1, num_samples=2.0), "num_samples"),
        (lambda: SF.concrete_bernoulli(ONES, 0.1, generator=3), "generator"),
        (lambda: SF.concrete_bernoulli(ONES, 0.1, straight_through=True), "hard=True"),
        (lambda: SF.gumbel_softmax(torch.ones(3, 0), 0.1), "at least one class"),
        (lambda: SF.sample_structure(ONES, ONES[:2], 4, 2), "b must have shape"),
        (lambda: SF.sample_structure(ONES[None], ONES[None], 4, 2), r"\(K,\)"),
        (lambda: SF.sample_structure(ONES, ONES, -1, 2), "width"),
        (lambda: SF.sample_structure(ONES * torch.nan, ONES, 4, 2), "a must be positive"),
        (lambda: SF.sample_structure(ONES, ONES * 0, 4, 2), "b must be positive"),
        (lambda: SF.beta_kl(ONES, ONES * torch.inf, 1, 1), "b must be positive"),
        (lambda: SF.beta_kl(ONES, ONES, 1, -2), "beta must be positive"),
        (lambda: SF.masked_residual_linear(torch.eye(3), torch.ones(2, 3), torch.eye(3)), "mask"),
        (lambda: SF.masked_residual_linear(torch.eye(3), ONES, torch.ones(2, 3)), "weight"),
        (lambda: fastsb.backend("gpu"), "'reference'"),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "reference"], indirect=True)  # Triton's sticks give NaN
def test_other_operations(backend, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("which", [0, 1, 2, 4])
@pytest.mark.parametrize("swap", [lambda t: t.half(), lambda t: t[..., :2].clone()])
def test_data_swapped_before_backward(which, swap):
    inputs = [t.requires_grad_() for t in stack_inputs()]
    out = SF.masked_residual_stack(*inputs)
    inputs[which].data = swap(inputs[which].data)
    with pytest.raises(RuntimeError, match="between the forward and the backward pass"):
        out.sum().backward()


def test_freed_storage():
    inputs = stack_inputs()
    inputs[2].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="free a tensor"):
        SF.masked_residual_stack(*inputs)
