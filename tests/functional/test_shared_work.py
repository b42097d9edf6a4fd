"""Samples whose masks agree share their states, and nearly equal ones a product."""

import functools

import pytest
import torch

import fastsb
import fastsb.functional as SF
from fastsb.functional import _bfloat16
from tests.helpers import assert_matches_reference, evaluate, fresh_stats, rms, stack_inputs
from tests.property_based import given, settings, st

SETTINGS = {"norm": True, "training": True, "cutoff": 1e-4, "pooled": False}
SETTINGS |= {"negative_slope": 0.01, "activation": "leaky_relu", "layer_norm": False}


def trained_inputs(samples=6, layers=4, batch=37, width=40, size=None, kernel=3, odd=0.03):
    """Masks as after training: ones but for a few units, and a last layer that is mostly off."""
    h, masks, weight, *units = stack_inputs(samples, layers, batch, width, density=0.5)
    usual = torch.ones(layers, width)
    usual[-1], usual[:, 1] = 0, 0
    varies = torch.rand(samples, layers, 1) < 0.6
    masks = torch.where(varies & (torch.rand(masks.shape) < odd), masks.clamp(max=0.9), usual)
    if size:
        h, weight = torch.randn(*h.shape, *size), torch.randn(*weight.shape, kernel, kernel)
        weight /= kernel * width**0.5
    return [h, masks, weight, *units]


def sampled(masks, stats=None, **options):
    """The stack as the layers call it. Only masks that are not 1 have a gradient, or are moved."""

    def run(h, z, *parameters):
        z = torch.where(masks == 1, 1, z)
        own = stats and (*(t.to(h.dtype, copy=True) for t in stats[:2]), stats[2].clone())
        out = SF.sampled_stack((h, z, *parameters), own, **SETTINGS | options)
        return (out, *own) if own else out

    return run


def used_stats(layers, width):
    return (
        torch.randn(layers, width),
        torch.rand(layers, width) + 0.5,
        torch.randint(9, (layers, width)),
    )


@settings(max_examples=50)
@given(
    seed=st.integers(0, 2**16),
    shapes=st.fixed_dictionaries(
        {
            "samples": st.integers(2, 9),
            "layers": st.integers(2, 5),
            "batch": st.sampled_from([5, 33, 70, 140]),
            "width": st.sampled_from([9, 24, 41, 70, 135]),
            "odd": st.sampled_from([0.0, 0.03, 0.3]),
        }
    ),
    training=st.booleans(),
)
def test_dense(fused, seed, shapes, training):
    torch.manual_seed(seed)
    inputs, stats = trained_inputs(**shapes), used_stats(shapes["layers"], shapes["width"])
    assert_matches_reference(
        sampled(inputs[1], stats, training=training, negative_slope=0.9), inputs, 3
    )


# Padded images; then interleaved ones, with odd sides, a short last group, and several slices.
IMAGES = [
    {"batch": 3, "size": (4, 5), "width": 24},
    {"batch": 3, "size": (4, 5), "width": 24, "kernel": 5},
    {"batch": 16, "size": (4, 4), "width": 24},
    {"batch": 27, "size": (5, 3), "width": 35},
    {"batch": 10, "size": (2, 3), "width": 131, "samples": 3, "layers": 3},
    {"batch": 45, "size": (9, 10), "width": 19, "samples": 3},
]


@pytest.mark.parametrize("shapes", IMAGES, ids=str)
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.long_grid
def test_images(isa, shapes, pooled):
    inputs = trained_inputs(**shapes, odd=0.08)
    if pooled:
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    # With no kink, since among this many values one would fall on either side of it.
    stack = sampled(inputs[1], fresh_stats(*inputs[3].shape), pooled=pooled, negative_slope=1.0)
    assert_matches_reference(stack, inputs, trials=2)


def test_other_backends_take_the_mean_afterwards(backend):
    inputs = trained_inputs(2, 2, 3, 5, size=(3, 2))
    whole, pooled = (sampled(inputs[1], pooled=p)(*inputs) for p in (False, True))
    torch.testing.assert_close(pooled, whole.mean((3, 4)))


@pytest.mark.parametrize("shapes", [{}, {"width": 140}, *IMAGES[::3]], ids=str)
def test_the_public_functions_give_every_mask_its_gradient(isa, shapes):
    h, masks, *parameters = trained_inputs(**shapes)
    stack = SF.masked_residual_conv_stack if "size" in shapes else SF.masked_residual_stack
    stack = functools.partial(stack, negative_slope=1.0)
    assert_matches_reference(stack, [h, masks, *parameters], trials=3)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_interleaved_images_with_any_masks(isa, channels_last, per_row, shared):
    h, masks, weight, *units = stack_inputs(2, 2, 29, 17, shared, per_row)
    h, weight = torch.randn(*h.shape, 3, 4), torch.randn(*weight.shape, 3, 3) / 12
    h = h.movedim(-3, -1).contiguous().movedim(-1, -3) if channels_last else h
    assert_matches_reference(SF.masked_residual_conv_stack, [h, masks, weight, *units], trials=3)


@pytest.mark.parametrize(
    "shapes",
    [
        {"batch": 600, "width": 70},
        {"batch": 300, "width": 150},
        {"batch": 4, "width": 300, "samples": 20},
    ]
    + [{"batch": batch, "size": (12, 12), "width": 40} for batch in (6, 75)],
    ids=str,
)
@pytest.mark.parametrize("training", [False, True])
def test_threads_change_nothing(shapes, training):
    inputs, results = trained_inputs(**shapes), []
    stack = sampled(inputs[1], used_stats(*inputs[3].shape), training=training)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        with torch.no_grad():
            predicted = stack(*inputs)
        results.append([*predicted, *evaluate(stack, inputs)])
        torch.testing.assert_close(predicted[0], results[-1][4], rtol=1e-4, atol=1e-4)
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_equal_samples_cost_one(isa):
    def tape(samples):
        h, _, *parameters = trained_inputs(batch=64)
        masks = torch.ones(samples, 4, 40, requires_grad=True)
        out = SF.sampled_stack((h, masks, *parameters), None, **SETTINGS)
        return len(out.grad_fn.saved_tensors[0])

    assert tape(7) == tape(1)


@pytest.mark.parametrize("shapes", [{}, {"batch": 5, "size": (4, 3)}], ids=str)
@pytest.mark.parametrize("options", [{}, {"training": False}, {"norm": False}], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_with_amx_autocast_hands_the_products_to_the_library(monkeypatch, shapes, options, shared):
    monkeypatch.setattr(_bfloat16, "_HAS_AMX", True)
    monkeypatch.setattr(_bfloat16, "_MIN_MULTIPLICATIONS", 0)
    inputs = trained_inputs(**shapes, odd=0.1)
    if not shared:
        inputs[0] = torch.randn(6, *inputs[0].shape)
    stats = used_stats(4, 40) if options.get("norm", True) else None
    pooled = bool(shapes) and shared
    stack = sampled(inputs[1], stats, negative_slope=0.9, pooled=pooled, **options)
    with fastsb.backend("reference"):
        exact = evaluate(stack, inputs, torch.float64)
    got = evaluate(torch.autocast("cpu")(stack), inputs)
    del got[-3], exact[-3]  # batch norm leaves the bias's gradient to rounding
    assert rms(got[0] - exact[0]) > 1e-4 * rms(exact[0])
    for ours, expected in zip(got, exact, strict=True):
        assert ours.dtype in (torch.float32, torch.int64)
        assert rms(ours - expected) <= 4 * torch.finfo(torch.bfloat16).eps * rms(expected)
