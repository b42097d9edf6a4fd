"""The stack's kernels against the float64 reference: C++ on every instruction set, and Triton."""

import pytest
import torch

import fastsb
import fastsb.functional as SF
from tests.helpers import assert_matches_reference, evaluate, stack_inputs
from tests.property_based import given, settings, st

MODES = ["batch", "tracked", "eval", "no norm"]


def make_stack(mode, layers, width, **options):
    """The stack as a function of its six tensors that also returns the statistics."""
    start = torch.randn(layers, width), torch.rand(layers, width) + 0.5
    count = torch.randint(0, 4, (layers, width)) ** 3

    def run(*inputs):
        if mode in ("batch", "no norm"):
            return SF.masked_residual_stack(*inputs, norm=mode == "batch", **options)
        stats = *(t.to(inputs[0].dtype, copy=True) for t in start), count.clone()
        training = mode == "tracked"
        out = SF.masked_residual_stack(*inputs, running_stats=stats, training=training, **options)
        return out, *stats

    return run


@pytest.mark.long
@settings(max_examples=120)
@given(
    samples=st.integers(1, 5),
    layers=st.integers(1, 4),
    batch=st.integers(3, 150),
    width=st.integers(1, 70),
    shared=st.booleans(),
    per_row=st.booleans(),
    density=st.sampled_from([0.05, 0.3, 0.7, 1.0]),
    absent=st.sets(st.sampled_from([3, 4, 5])),
    mode=st.sampled_from(MODES),
    cutoff=st.sampled_from([1e-4, 0.5, None]),
    slope=st.sampled_from([0.01, 0.2, -0.5]),
    seed=st.integers(0, 2**16),
)
def test_values_and_gradients(
    fused,
    samples,
    layers,
    batch,
    width,
    shared,
    per_row,
    density,
    absent,
    mode,
    cutoff,
    slope,
    seed,
):
    torch.manual_seed(seed)
    inputs = stack_inputs(samples, layers, batch, width, shared, per_row, density)
    inputs[1] *= torch.randn(inputs[1].shape).sign()
    inputs = [None if i in absent else t for i, t in enumerate(inputs)]
    stack = make_stack(mode, layers, width, cutoff=cutoff, negative_slope=slope)
    assert_matches_reference(stack, inputs)


@pytest.mark.parametrize("batch", [0, 1, 17, 129])
@pytest.mark.parametrize("width", [0, 1, 17, 129])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.interpreted_tiles(rows=256)
def test_edge_shapes(fused, batch, width, per_row):
    for mode in MODES:
        inputs = stack_inputs(2, 2, batch, width, shared=mode != "tracked", per_row=per_row)
        assert_matches_reference(make_stack(mode, 2, width), inputs)


@pytest.mark.parametrize(("batch", "width"), [(128, 100), (40, 512), (5000, 9)])
@pytest.mark.interpreted_tiles(rows=512)
@pytest.mark.slow_to_interpret
def test_large_shapes(fused, batch, width):
    assert_matches_reference(make_stack("tracked", 2, width), stack_inputs(2, 2, batch, width), 2)


def assert_right_on_any_threads(stack, inputs):
    torch.set_num_threads(1)
    assert_matches_reference(stack, inputs)
    alone = evaluate(stack, inputs)
    torch.set_num_threads(3)
    assert all(map(torch.equal, evaluate(stack, inputs), alone))


@pytest.mark.parametrize(("batch", "width"), [(3, 301), (131, 259), (259, 131)])
def test_products_that_end_inside_a_block(isa, batch, width):
    assert_right_on_any_threads(make_stack("tracked", 2, width), stack_inputs(2, 2, batch, width))


# The last has several groups, the last of them short.
@pytest.mark.parametrize("shape", [(9, 3, 1, 21), (7, 3, 5, 70), (6, 3, 19, 150), (70, 2, 3, 260)])
@pytest.mark.parametrize(("shared", "per_row"), [(True, False), (False, False), (True, True)])
def test_small_batches_whose_samples_share_a_product(isa, shape, shared, per_row):
    inputs = stack_inputs(*shape, shared, per_row, density=0.8)
    inputs[1][1, 1:] = 0  # a sample that ends early
    inputs[1][..., 2] = 0  # and a unit that none needs
    mode = "tracked" if shape[2] >= 5 else "eval"
    assert_right_on_any_threads(make_stack(mode, shape[1], shape[3]), inputs)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "batch", [0, 1, 64, pytest.param(211, marks=pytest.mark.too_long_to_interpret)]
)
@pytest.mark.interpreted_tiles(rows=256)
def test_without_gradients(fused, shared, per_row, mode, batch):
    inputs, stack = stack_inputs(4, 4, batch, 37, shared, per_row), make_stack(mode, 4, 37)
    with torch.no_grad():
        got = stack(*inputs)
    got = got if isinstance(got, tuple) else (got,)
    for value, expected in zip(got, evaluate(stack, inputs), strict=False):
        assert torch.equal(value, expected)


def test_a_wide_stack_predicts_the_same_without_gradients_and_for_few_rows(isa):
    inputs, stack = stack_inputs(6, 2, 19, 301), make_stack("eval", 2, 301)
    with torch.no_grad():
        got = stack(*inputs)[0]
        for rows in (1, 3):
            assert torch.equal(stack(inputs[0][:rows], *inputs[1:])[0], got[:, :rows])
    assert torch.equal(got, evaluate(stack, inputs)[0])


@pytest.mark.too_long_to_interpret
def test_an_output_too_large_for_the_caches(fused):
    h, *rest = stack_inputs(90, 2, 2603, 37, density=0.1)
    out = SF.masked_residual_stack(h, *rest, norm=False)
    parts = [SF.masked_residual_stack(part, *rest, norm=False) for part in h.split(1000)]
    assert out.numel() > 2**23
    assert torch.equal(out, torch.cat(parts, 1))


@pytest.mark.slow_to_interpret
def test_variance_does_not_cancel(fused):
    h, masks, weight, bias, gain, shift = stack_inputs(2, 1, 500, 24, density=1)
    inputs = [h, masks, weight, bias + 1e3, gain, shift]
    stack = make_stack("tracked", 1, 24)
    assert_matches_reference(stack, inputs)
    with fastsb.backend("reference"):
        exact = stack(*(t.double() for t in inputs))
    assert torch.allclose(stack(*inputs)[2].double(), exact[2], rtol=1e-4)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("mode", ["tracked", "eval"])
@pytest.mark.too_long_to_interpret
def test_results_do_not_depend_on_the_threads(fused, per_row, shared, mode):
    inputs, stack = stack_inputs(5, 4, 300, 70, shared, per_row), make_stack(mode, 4, 70)
    results = []
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        with torch.no_grad():
            predicted = stack(*inputs)
        results.append([*predicted, *evaluate(stack, inputs)])
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


@pytest.mark.parametrize("only", range(6))
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.slow_to_interpret
def test_each_gradient_alone(fused, only, per_row):
    inputs = stack_inputs(per_row=per_row)

    def one(value):
        return SF.masked_residual_stack(*inputs[:only], value, *inputs[only + 1 :])

    expected = evaluate(SF.masked_residual_stack, inputs)[1 + only]
    assert torch.equal(evaluate(one, [inputs[only]])[1], expected)
