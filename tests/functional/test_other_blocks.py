"""ReLU, GELU, SiLU, layer norm and 1-D convolutions in the stack's kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fastsb.functional as SF
from fastsb.functional import _bfloat16
from tests.functional.test_conv_stack import conv_inputs
from tests.functional.test_shared_work import trained_inputs
from tests.functional.test_stack_parity import MODES, assert_right_on_any_threads, make_stack
from tests.helpers import assert_matches_reference, evaluate, rms, stack_inputs
from tests.property_based import given, settings, st

ACTIVATIONS = ["gelu", "silu", "relu", "leaky_relu"]
blocks = st.fixed_dictionaries(
    {"activation": st.sampled_from(ACTIVATIONS), "layer_norm": st.booleans()}
)


def signal_inputs(length=11, kernel=3, **options):
    h, masks, weight, *units = conv_inputs((1, length), kernel, **options)
    return [h.squeeze(-2), masks, weight[..., 0, :] * kernel**0.5, *units]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_is_layer_norm_conv1d_activation_batch_norm_mask_and_residual(backend, activation):
    h, masks, weight, bias, gain, shift = inputs = signal_inputs()
    out = SF.masked_residual_conv1d_stack(*inputs, activation=activation, layer_norm=True)
    for got, own in zip(out, masks, strict=True):
        state = h
        for k, z in enumerate(own):
            y = F.conv1d(F.layer_norm(state.mT, (9,)).mT, weight[k], bias[k], padding=1)
            y = F.batch_norm(getattr(F, activation)(y), None, None, gain[k], shift[k], True)
            state = state + z[:, None] * y
        torch.testing.assert_close(got, state)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**16),
    block=blocks,
    mode=st.sampled_from(MODES),
    shapes=st.fixed_dictionaries(
        {
            "samples": st.integers(1, 4),
            "layers": st.integers(1, 3),
            "batch": st.sampled_from([5, 16, 37, 130]),
            "width": st.sampled_from([5, 16, 21, 70]),
            "shared": st.booleans(),
            "per_row": st.booleans(),
            "density": st.sampled_from([0.1, 0.5, 1.0]),
        }
    ),
)
def test_dense(fused, seed, block, mode, shapes):
    torch.manual_seed(seed)
    stack = make_stack(mode, shapes["layers"], shapes["width"], **block)
    assert_matches_reference(stack, stack_inputs(**shapes))


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**16),
    block=blocks,
    norm=st.booleans(),
    shapes=st.fixed_dictionaries(
        {
            "samples": st.integers(1, 3),
            "layers": st.integers(1, 3),
            "width": st.sampled_from([5, 8, 17]),
            "length": st.sampled_from([1, 2, 7, 16, 45]),
            "kernel": st.sampled_from([1, 3, 5, 9]),
            "shared": st.booleans(),
            "per_row": st.booleans(),
            "channels_last": st.booleans(),
        }
    ),
)
def test_signals(fused, seed, block, norm, shapes):
    torch.manual_seed(seed)
    function = functools.partial(SF.masked_residual_conv1d_stack, norm=norm, **block)
    assert_matches_reference(function, signal_inputs(**shapes))


def test_nine_taps_in_a_line_are_no_square(fused):
    assert_matches_reference(SF.masked_residual_conv1d_stack, signal_inputs(20, 9, layers=1))


@pytest.mark.parametrize("batch", [3, 19])  # padded, and interleaved
@pytest.mark.parametrize("layer_norm", [True, False])
def test_images(fused, batch, layer_norm):
    options = {"activation": "gelu", "layer_norm": layer_norm}
    function = functools.partial(SF.masked_residual_conv_stack, **options)
    assert_matches_reference(function, conv_inputs((3, 4), batch=batch, width=17, layers=2), 3)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("mode", ["tracked", "eval"])
@pytest.mark.full
def test_deep_layer_norm_with_and_without_gradients(fused, shared, mode):
    inputs = stack_inputs(2, 8, 40, 19, shared)
    inputs[1][0, 2] = inputs[1][1, 6] = inputs[1][0, 7] = 0
    stack = make_stack(mode, 8, 19, activation="silu", layer_norm=True)
    assert_matches_reference(stack, inputs, 3)
    with torch.no_grad():
        got = stack(*inputs)[0]
    assert torch.equal(got, evaluate(stack, inputs)[0])


@pytest.mark.parametrize("layer_norm", [True, False])
def test_samples_that_share_their_work(isa, layer_norm):
    h, masks, *parameters = trained_inputs()
    options = {"activation": "gelu", "layer_norm": layer_norm}

    def stack(h, *parameters):
        return SF.masked_residual_stack(h, masks.to(h.dtype), *parameters, **options)

    assert_matches_reference(stack, [h, *parameters])


@pytest.mark.parametrize("layer_norm", [True, False])
def test_threads_change_nothing(isa, layer_norm):
    stack = make_stack("tracked", 2, 131, activation="gelu", layer_norm=layer_norm)
    assert_right_on_any_threads(stack, stack_inputs(2, 2, 259, 131))


def test_layer_norm_needs_the_state_when_the_weights_are_frozen(fused):
    h, *rest = stack_inputs()

    def stack(h):
        return SF.masked_residual_stack(h, *(t.to(h.dtype) for t in rest), layer_norm=True)

    assert_matches_reference(stack, [h])


def test_layer_norm_does_not_cancel(fused):
    h, *rest = stack_inputs(density=1)
    function = functools.partial(SF.masked_residual_stack, layer_norm=True)
    assert_matches_reference(function, [h + 1e3, *rest])


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_an_activation_over_its_whole_range(fused, activation):
    x = torch.cat([torch.linspace(-12, 12, 200), torch.tensor([-1e30, -200, 0, 200, 1e30])])
    h = torch.stack([x, 0 * x], 1).requires_grad_()
    weight, mask = torch.tensor([[0.0, 0], [1, 0]]), torch.tensor([0.0, 1])
    y = SF.masked_residual_linear(h, mask, weight, norm=False, activation=activation)[:, 1]
    exact = getattr(F, activation)(double := x.double().requires_grad_())
    torch.testing.assert_close(y, exact.float(), rtol=1e-6, atol=5e-7)
    slopes = torch.autograd.grad(y.sum(), h)[0][:, 0], torch.autograd.grad(exact.sum(), double)[0]
    torch.testing.assert_close(slopes[0], slopes[1].float(), rtol=1e-6, atol=5e-7)


def test_the_bfloat16_route_has_them_too(monkeypatch):
    monkeypatch.setattr(_bfloat16, "_HAS_AMX", True)
    monkeypatch.setattr(_bfloat16, "_MIN_MULTIPLICATIONS", 0)
    inputs, options = signal_inputs(), {"activation": "gelu", "layer_norm": True}
    expected = SF.masked_residual_conv1d_stack(*inputs, **options)
    with torch.autocast("cpu"):
        got = SF.masked_residual_conv1d_stack(*inputs, **options)
    assert 1e-4 < rms(got - expected) / rms(expected) < 0.02


def test_errors():
    h, masks, weight, *_ = signal_inputs()
    with pytest.raises(ValueError, match="one of 'relu', 'leaky_relu', 'gelu', 'silu'; got 'tanh'"):
        SF.masked_residual_conv1d_stack(h, masks, weight, activation="tanh")
    with pytest.raises(ValueError, match=r"\(L, M, M, k\) with k odd"):
        SF.masked_residual_conv1d_stack(h, masks, weight[..., :2])
    with pytest.raises(ValueError, match=r"\(B, M, T\) or \(S, B, M, T\) with M = 9"):
        SF.masked_residual_conv1d_stack(h.mT, masks, weight)
