"""A dense SB-LWTA classifier as one operation, against its reference in float64."""

import pytest
import torch

import fastsb.functional as SF
from fastsb.kernels import cpu, kernels_for, reference
from fastsb.kernels.arguments import ChainBatch, ChainLayer, LayerDraw
from tests.helpers import assert_matches_reference, evaluate
from tests.property_based import given, settings, st


def case(*, rows, inputs, hidden, bias=True, weighted=True):
    """The loss as a function of the tensors. `hidden` has each layer's blocks and competitors."""
    x, y, tensors = torch.randn(rows, inputs), torch.randint(5, (rows,)), []
    for blocks, competitors in [*hidden, (5, 1)]:
        shape = blocks * competitors, inputs
        tensors += [torch.randn(shape) / inputs**0.5, torch.randn(shape) / 2 - 3]
        tensors += [torch.randn(blocks, inputs) + 1, torch.randn(shape[0]) if bias else None]
        tensors += [torch.rand(blocks) + 1, torch.randn(blocks) / 3]
        inputs = shape[0]
    relus = [competitors == 1 for _, competitors in hidden] + [False]
    draws = [LayerDraw(2**62 + k, 7 + k, 99 - k, 0.75, 0.25) for k in range(len(relus))]

    def loss(*own):
        layers = [
            ChainLayer(own[6 * k : 6 * k + 6], own[0].new_zeros(()), relu, weighted, alpha=1.5)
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
    }
)


@settings(max_examples=25)
@given(seed=st.integers(0, 2**16), options=CASES)
def test_loss_and_every_gradient(isa, seed, options):
    torch.manual_seed(seed)
    assert_matches_reference(*case(**options))


def test_threads_change_nothing():
    (loss, tensors), results = case(rows=250, inputs=300, hidden=[(150, 2), (40, 3)]), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(evaluate(loss, tensors))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_layers_that_do_not_fit_are_refused():
    loss, tensors = case(rows=3, inputs=4, hidden=[(2, 2)])
    tensors[6] = torch.randn(5, 3)
    with pytest.raises(RuntimeError, match="a kernel expected 20"):
        loss(*tensors)
