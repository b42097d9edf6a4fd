import functools

import pytest
import torch
import torch.nn.functional as F

import fastsb
import fastsb.functional as SF
from tests.helpers import assert_matches_reference, evaluate, fresh_stats, rms, stack_inputs
from tests.property_based import given, settings, st


def conv_inputs(size=(5, 7), kernel=3, channels_last=False, batch=4, width=9, **options):
    h, masks, weight, *units = stack_inputs(batch=batch, width=width, **options)
    h = torch.randn(*h.shape, *size)
    weight = torch.randn(*weight.shape, kernel, kernel) / (max(width, 1) ** 0.5 * kernel)
    return [as_channels_last(h) if channels_last else h, masks, weight, *units]


def as_channels_last(h):
    return h.movedim(-3, -1).contiguous().movedim(-1, -3)


def test_it_is_conv2d_batch_norm_mask_and_residual(backend):
    h, masks, weight, bias, gain, shift = conv_inputs()
    out = SF.masked_residual_conv_stack(h, masks, weight, bias, gain, shift)
    for got, own in zip(out, masks, strict=True):
        state = h
        for k, z in enumerate(own):
            y = F.leaky_relu(F.conv2d(state, weight[k], bias[k], padding=1))
            state = state + z[:, None, None] * F.batch_norm(y, None, None, gain[k], shift[k], True)
        torch.testing.assert_close(got, state)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    norm=st.booleans(),
    shapes=st.fixed_dictionaries(
        {
            "samples": st.integers(1, 3),
            "layers": st.integers(1, 3),
            "batch": st.integers(3, 6),
            "width": st.sampled_from([1, 3, 8, 17]),
            "size": st.tuples(st.integers(1, 6), st.sampled_from([2, 3, 7, 16, 19])),
            "kernel": st.sampled_from([1, 3, 5]),
            "density": st.sampled_from([0.1, 0.5, 1.0]),
            "shared": st.booleans(),
            "per_row": st.booleans(),
            "channels_last": st.booleans(),
        }
    ),
)
def test_values_and_gradients(fused, seed, norm, shapes):
    torch.manual_seed(seed)
    function = functools.partial(SF.masked_residual_conv_stack, norm=norm)
    assert_matches_reference(function, conv_inputs(**shapes))


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("per_row", [True, False])
@pytest.mark.too_long_to_interpret
@pytest.mark.long_grid
def test_samples_that_run_in_several_groups(fused, shared, per_row):
    inputs = conv_inputs((14, 14), batch=40, width=20, shared=shared, per_row=per_row)
    # With no kink, since among this many values one would fall on either side of it.
    function = functools.partial(SF.masked_residual_conv_stack, negative_slope=1.0)
    assert_matches_reference(function, inputs, trials=2)
    with torch.no_grad():
        untaped = function(*inputs)
    assert torch.equal(untaped, evaluate(function, inputs)[0])


@pytest.mark.parametrize(
    "shapes",
    [
        {"batch": 0},
        {"width": 0},
        {"size": (0, 3)},
        {"size": (3, 0)},
        {"size": (1, 1), "kernel": 5, "batch": 9},
        {"batch": 1},
        {"density": 0.0},
        {"width": 129, "batch": 2},
    ],
    ids=str,
)
@pytest.mark.interpreted_tiles(rows=256)
def test_edges(fused, shapes):
    assert_matches_reference(SF.masked_residual_conv_stack, conv_inputs(**shapes))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.too_long_to_interpret
def test_running_statistics_and_chunked_prediction(fused, channels_last, per_row, shared):
    inputs = conv_inputs((16, 12), 3, channels_last, 25, per_row=per_row, shared=shared)

    def train_then_predict():
        stats = fresh_stats(3, 9)
        run = functools.partial(SF.masked_residual_conv_stack, *inputs, running_stats=stats)
        return run(), run(), run(training=False), *stats

    ours = train_then_predict()
    with fastsb.backend("reference"):
        theirs = train_then_predict()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    for out in (*ours[:3], *theirs[:3]):
        assert (out.movedim(2, -1) if channels_last else out).is_contiguous()


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.slow_to_interpret
def test_running_statistics(fused, per_row):
    def train(*inputs):
        stats = fresh_stats(2, 9, dtype=inputs[0].dtype)
        return SF.masked_residual_conv_stack(*inputs, running_stats=stats), *stats

    assert_matches_reference(train, conv_inputs(layers=2, per_row=per_row, channels_last=per_row))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow_to_interpret
def test_half_precision_loses_no_more_than_its_rounding(fused, dtype):
    inputs = [t.to(dtype) for t in conv_inputs(samples=2, layers=2)]
    function = functools.partial(SF.masked_residual_conv_stack, negative_slope=1.0)  # no kink
    got, exact = (evaluate(function, inputs, own) for own in (dtype, torch.float64))
    for i in (0, 1, 2, 3, 5, 6):  # without a kink, batch norm leaves the bias no gradient
        assert got[i].dtype is dtype
        assert rms(got[i] - exact[i]) < 4 * torch.finfo(dtype).eps * rms(exact[i])


@pytest.mark.slow_to_interpret
def test_gradients_with_running_statistics(fused):
    stats = torch.randn(3, 9), torch.rand(3, 9) + 0.5, torch.randint(3, (3, 9))

    def predict(*inputs):
        own = stats[0].to(inputs[0]), stats[1].to(inputs[0]), stats[2]
        return SF.masked_residual_conv_stack(*inputs, running_stats=own, training=False)

    assert_matches_reference(predict, conv_inputs())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "after",
    [
        as_channels_last,
        lambda out: out.mean((3, 4)),
        lambda out: out.transpose(3, 4)[:, 1:],
        torch.relu_,
    ],
)
@pytest.mark.slow_to_interpret
def test_incoming_gradients_in_any_layout(fused, channels_last, after):
    assert_matches_reference(
        lambda h, *rest: after(SF.masked_residual_conv_stack(h[..., 1:, :], *rest)),
        conv_inputs(channels_last=channels_last),
    )
    assert_matches_reference(
        lambda *inputs: after(SF.masked_residual_conv_stack(*inputs)),
        conv_inputs(channels_last=channels_last),
    )


def test_threads_change_nothing():
    inputs, results = conv_inputs((14, 14), batch=16, width=40), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        results.append(evaluate(SF.masked_residual_conv_stack, inputs))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_one_layer_is_a_stack_of_one():
    h, masks, *parameters = conv_inputs(layers=1)
    own = [p[0] for p in parameters]
    stacked = SF.masked_residual_conv_stack(h, masks, *parameters)
    assert torch.equal(SF.masked_residual_conv2d(h, masks, *own), stacked)
    torch.testing.assert_close(SF.masked_residual_conv2d(h, masks[1, 0], *own), stacked[1])


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (0, (4, 9), r"h must have shape \(B, M, H, W\).*M = 9, got \(4, 9\)"),
        (0, (4, 5, 7, 9), r"h must have shape .*got \(4, 5, 7, 9\)"),
        (0, (2, 4, 9, 5, 7), "as many samples as masks"),
        (1, (3, 3, 5, 9), "masks must have shape .*B = 4"),
        (2, (3, 9, 9), r"weight must have shape \(L, M, M, k, k\)"),
        (2, (3, 9, 9, 2, 2), "k odd"),
        (2, (3, 9, 9, 3, 1), r"got \(3, 9, 9, 3, 1\)"),
        (4, (9,), "gain must have shape"),
    ],
)
def test_a_wrong_shape_is_named(index, shape, message):
    inputs = conv_inputs()
    inputs[index] = torch.zeros(shape)
    with pytest.raises(ValueError, match=message):
        SF.masked_residual_conv_stack(*inputs)
