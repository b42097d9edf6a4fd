"""An SB-LWTA convolution with its competition and pooling, against its reference in float64."""

import pytest
import torch

import fastsb
import fastsb.functional as SF
from fastsb.kernels import cpu, kernels_for, reference
from fastsb.kernels.arguments import Convolution, ConvOptions, Sweep
from fastsb.nn import LWTAConv2d
from tests.helpers import assert_matches_reference, evaluate
from tests.property_based import given, settings, st

NO_POOL, HALVING, OVERLAPPING = Sweep(), Sweep(2, 2), Sweep(3, 2, 1)


def case(
    *,
    shape=(19, 3, 9, 11),
    blocks=3,
    windows=(Sweep(3), Sweep(3)),  # noqa: B008
    pool=(HALVING, HALVING),
    competitors=2,
    relu=False,
    hard=False,
    channels_last=False,
    bias=True,
):
    """Return the operation as a function of x, the weight and the bias, and those tensors."""
    relu = relu and competitors == 1
    options = ConvOptions(windows, pool, competitors, relu, hard, channels_last)
    weight = torch.randn(blocks * competitors, shape[1], windows[0].size, windows[1].size)
    weight /= weight[0].numel() ** 0.5

    def convolve(x, weight, bias):
        scalars = x.new_tensor(0.75), x.new_tensor(0.25), torch.tensor(2**62 + 5)
        backend = SF if kernels_for(x) is cpu else reference
        return backend.convolution(Convolution(x, weight, bias, *scalars, options))

    return convolve, [torch.randn(shape), weight, torch.randn(len(weight)) if bias else None]


WINDOWS = st.builds(
    Sweep, st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2)
)
POOLS = st.sampled_from([NO_POOL, HALVING, OVERLAPPING, Sweep(1, 2), Sweep(2, 1, 1)])
CASES = st.fixed_dictionaries(
    {
        "shape": st.tuples(
            st.sampled_from([1, 16, 19]), st.integers(1, 4), st.integers(7, 13), st.integers(7, 13)
        ),
        "blocks": st.sampled_from([1, 3, 7]),
        "windows": st.tuples(WINDOWS, WINDOWS),
        "pool": st.tuples(POOLS, POOLS),
        "competitors": st.integers(1, 3),
        **dict.fromkeys(["relu", "hard", "channels_last", "bias"], st.booleans()),
    }
)


@settings(max_examples=25)
@given(seed=st.integers(0, 2**16), options=CASES)
def test_the_output_and_every_gradient(isa, fenced, seed, options):
    torch.manual_seed(seed)
    assert_matches_reference(*case(**options), trials=3)


@pytest.mark.parametrize("images", [9, 32, 70])
@pytest.mark.parametrize("competitors", [2, 3])
def test_threads_change_nothing(fenced, images, competitors):
    shape, pool, results = (images, 7, 20, 21), (OVERLAPPING, HALVING), []
    convolve, tensors = case(shape=shape, blocks=7, pool=pool, competitors=competitors)
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        results.append(evaluate(convolve, tensors))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_equal_pixels_and_nans_are_pooled_as_in_torch(isa):
    convolve, (x, weight, bias) = case(pool=(OVERLAPPING, OVERLAPPING), hard=True)
    x, weight, bias = x.round(), (4 * weight).round(), bias.round()
    got, expected = (
        evaluate(convolve, [x, weight, bias], dtype) for dtype in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(got, [tensor.float() for tensor in expected], atol=1e-4, rtol=1e-5)
    x[3, 1, 4, 4] = torch.nan
    got, expected = (
        convolve(x, weight, bias)[0],
        convolve(x.double(), weight.double(), bias.double())[0],
    )
    torch.testing.assert_close(got, expected.float(), equal_nan=True)


def test_a_gradient_can_be_differentiated_again():
    convolve, tensors = case(shape=(8, 2, 6, 6))

    def slope(x, weight, bias):
        return torch.autograd.grad(
            convolve(x, weight, bias)[0].square().sum(), x, create_graph=True
        )

    assert_matches_reference(slope, tensors, trials=3)


@pytest.mark.parametrize("competitors", [1, 2, 3])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_layer_computes_the_same_on_every_backend(fused, competitors, layout):
    # On a GPU, and without wide vectors, torch convolves and other kernels do the rest.
    layer = LWTAConv2d(3, 6, 3, competitors, relu=competitors == 1, padding=1, stride=(1, 2))
    layer.winner_kl_weight = 0.5
    x = torch.randn(16, 3, 5, 6)

    def convolve(x):
        return torch.max_pool2d(layer(x.to(memory_format=layout)), 2)

    got = evaluate(convolve, [x])
    with fastsb.backend("reference"):
        torch.testing.assert_close(got, evaluate(convolve, [x]), rtol=1e-4, atol=1e-5)


BAD_OPTIONS = {
    "a filter of another size": {"filter": (Sweep(4), Sweep(3))},
    "a filter wider than the image": {"filter": (Sweep(3), Sweep(3, dilation=6))},
    "negative padding": {"filter": (Sweep(3, padding=-1), Sweep(3))},
    "no stride": {"filter": (Sweep(3, 0), Sweep(3))},
    "negative dilation": {"filter": (Sweep(3, dilation=-1), Sweep(3))},
    "a pool wider than the maps": {"pool": (Sweep(8), NO_POOL)},
    "an empty pool": {"pool": (Sweep(0), NO_POOL)},
    "a dilated pool": {"pool": (Sweep(2, dilation=2), NO_POOL)},
    "a pool that lies in its padding": {"pool": (Sweep(2, padding=2), NO_POOL)},
    "a pool of over 256 pixels": {"pool": (Sweep(17, padding=8), Sweep(17, padding=8))},
    "a part of a block": {"competitors": 4},
    "no competitors": {"competitors": 0},
}


def arguments_with(**changes):
    options = ConvOptions((Sweep(3), Sweep(3)), (HALVING, HALVING), 2, False, False, False)
    tensors = torch.randn(4, 3, 9, 11), torch.randn(6, 3, 3, 3), torch.randn(6)
    scalars = torch.tensor(0.75), torch.tensor(0.25), torch.tensor(5)
    return Convolution(*tensors, *scalars, options._replace(**changes))


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_options_that_do_not_fit_never_reach_the_kernel(name):
    with pytest.raises(ValueError, match="do not fit images of shape"):
        cpu.convolution(arguments_with(**BAD_OPTIONS[name]), taped=True)


def test_tensors_of_the_wrong_size_or_type_never_reach_the_kernel():
    args = arguments_with()
    out, kl, tape = cpu.convolution(args, taped=True)
    for wrong in ({"bias": args.bias[1:]}, {"x": args.x.half()}, {"weight": args.weight.half()}):
        with pytest.raises(RuntimeError, match="a kernel expected"):
            cpu.convolution(args._replace(**wrong), taped=False)
    for grad, its_tape in ((out[1:], tape), (out, tape[1:])):
        with pytest.raises(RuntimeError, match="a kernel expected"):
            cpu.convolution_backward(args, grad, kl, its_tape, [True] * 3)
