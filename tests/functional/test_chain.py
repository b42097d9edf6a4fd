"""An SB-LWTA classifier as one operation, against its reference in float64."""

import math

import pytest
import torch

import fastsb.functional as SF
from fastsb.kernels import cpu, kernels_for, reference
from fastsb.kernels.arguments import (
    ChainBatch,
    ChainLayer,
    ChainParameters,
    ConvOptions,
    LayerDraw,
    Sweep,
    UnitPrior,
)
from tests.helpers import assert_matches_reference, evaluate
from tests.property_based import given, settings, st

GATINGS = "none", "weights", "units"


def case(
    *,
    rows,
    inputs,
    hidden,
    convolutions=(),
    bias=True,
    weighted=True,
    channels_last=False,
    gating="weights",
):
    """Return the loss as a function of the tensors, and those tensors.

    `hidden` has each dense layer's blocks and competitors, and `convolutions` also its pooling.
    With convolutions, `inputs` counts the images' channels. `gating` is one of GATINGS.
    """
    x = (
        torch.randn(rows, 13, 12, inputs).movedim(3, 1)
        if convolutions
        else torch.randn(rows, inputs)
    )
    x = x if channels_last else x.contiguous()
    y, tensors, options, state = torch.randint(5, (rows,)), [], [], x.shape
    for blocks, competitors, *pool in [*convolutions, *hidden, (5, 1)]:
        outputs = blocks * competitors
        if pool:
            shape, gates = (outputs, state[1], 3, 2), (blocks,)
            windows = Sweep(3, padding=1), Sweep(2)
            options.append(
                ConvOptions(windows, (*pool, *pool), competitors, competitors == 1, False, False)
            )
            state = options[-1].output_shape(state, outputs)
        else:
            shape, gates = (outputs, math.prod(state[1:])), (blocks, math.prod(state[1:]))
            options.append(None)
            state = rows, outputs
        tensors += [torch.randn(shape) / math.prod(shape[1:]) ** 0.5, torch.randn(shape) / 2 - 3]
        tensors.append(torch.randn(outputs) if bias else None)
        of_gates = torch.randn(gates) + 1, torch.rand(blocks) + 1, torch.randn(blocks) / 3
        tensors += [None] * 3 if gating == "none" else of_gates
        units = shape[1] + blocks * (len(options) <= len(convolutions) + len(hidden))
        tensors.append(torch.randn(units) + 1 if gating == "units" and not pool else None)
    sizes = [competitors for _, competitors, *_ in [*convolutions, *hidden]]
    relus, sizes = [size == 1 for size in sizes] + [False], [*sizes, 1]
    draws = [LayerDraw(2**62 + k, 40 + k, 7 + k, 99 - k, 0.75, 0.25) for k in range(len(relus))]

    def loss(*own):
        layers = [
            ChainLayer(
                ChainParameters(*own[7 * k : 7 * k + 7]),
                sizes[k],
                own[0].new_zeros(()),
                relu,
                weighted,
                1.5,
                options[k],
                UnitPrior(0.5, 0.25, 0.125),
            )
            for k, relu in enumerate(relus)
        ]
        batch = ChainBatch(x.to(own[0].dtype), y, draws, kl_weight=2**-8)
        if kernels_for(own[0]) is cpu:
            total, kl = SF.ChainLoss(layers)(batch)
        else:
            nll, kl = reference.chain_loss(layers, batch)
            total = nll + kl
        return total, kl, *(layer.winner_kl for layer in layers)

    return loss, tensors


CASES = st.fixed_dictionaries(
    {
        "rows": st.sampled_from([1, 7, 70]),
        "inputs": st.sampled_from([1, 19, 300]),
        "hidden": st.lists(st.tuples(st.sampled_from([1, 9, 35]), st.integers(1, 3)), max_size=2),
        "bias": st.booleans(),
        "weighted": st.booleans(),
        "gating": st.sampled_from(GATINGS),
    }
)


@settings(max_examples=25)
@given(seed=st.integers(0, 2**16), options=CASES)
def test_loss_and_every_gradient(isa, fenced, seed, options):
    torch.manual_seed(seed)
    assert_matches_reference(*case(**options))


POOLS = st.sampled_from([Sweep(), Sweep(2, 2), Sweep(3, 2, 1)])
CONVOLUTIONS = st.tuples(st.sampled_from([1, 4]), st.integers(1, 3), POOLS)
IMAGE_CASES = st.fixed_dictionaries(
    {
        "rows": st.sampled_from([3, 19]),
        "inputs": st.sampled_from([1, 3]),
        "convolutions": st.lists(CONVOLUTIONS, min_size=1, max_size=2),
        "hidden": st.sampled_from([[], [(9, 2)]]),
        "gating": st.sampled_from(GATINGS),
        **dict.fromkeys(["bias", "weighted", "channels_last"], st.booleans()),
    }
)


@settings(max_examples=10)
@given(seed=st.integers(0, 2**16), options=IMAGE_CASES)
def test_loss_and_every_gradient_with_convolutions(isa, fenced, seed, options):
    torch.manual_seed(seed)
    assert_matches_reference(*case(**options))


@pytest.mark.parametrize(
    "options",
    [
        {"rows": 250, "inputs": 300, "hidden": [(150, 2), (40, 3)], "gating": "units"},
        {
            "rows": 50,
            "inputs": 3,
            "hidden": [],
            "convolutions": [(6, 2, Sweep()), (5, 3, Sweep(2, 2))],
        },
    ],
    ids=["dense", "convolutional"],
)
def test_threads_change_nothing(fenced, options):
    (loss, tensors), results = case(**options), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(evaluate(loss, tensors))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_layers_that_do_not_fit_are_refused():
    loss, tensors = case(rows=3, inputs=4, hidden=[(2, 2)])
    tensors[7] = torch.randn(5, 3)
    with pytest.raises(RuntimeError, match="a kernel expected 15"):
        loss(*tensors)
    tensors[8], tensors[10] = torch.randn(2, 5, 3)
    with pytest.raises(ValueError, match="layer 1 needs rows of 3 features"):
        loss(*tensors)


@pytest.mark.parametrize(
    ("place", "tensor", "message"),
    [(4, None, "both of its sticks"), (6, torch.zeros(5), "a kernel expected 6")],
    ids=["a missing stick", "too few unit gates"],
)
def test_gates_that_do_not_fit_are_refused(place, tensor, message):
    loss, tensors = case(rows=3, inputs=4, hidden=[(2, 2)], gating="units")
    tensors[place] = tensor
    with pytest.raises((ValueError, RuntimeError), match=message):
        loss(*tensors)
