"""The whole network as one operation, against its reference in float64."""

import math

import pytest
import torch
from torch import nn

import fastsb
import fastsb.functional as SF
from fastsb._checks import InvalidSticksError
from fastsb.kernels import network as ops
from fastsb.training._optimizer import LayerwiseOptimizer
from tests.functional.networks import (
    SATURATED,
    UNSATURATED,
    Ensemble,
    FaintBlocks,
    Graph,
    NormalisedSiblings,
)
from tests.helpers import assert_matches_reference, evaluate
from tests.property_based import given, settings, st

CASES = st.fixed_dictionaries(
    {
        "likelihood": st.sampled_from(ops.LIKELIHOODS[:3]),
        "members": st.integers(1, 3),
        "samples": st.integers(1, 5),
        "rows": st.sampled_from([16, 37, 130]),
        "width": st.sampled_from([3, 20, 45]),
        "dense": st.sampled_from([1, 5, 19]),
        "outputs": st.sampled_from([2, 3, 11]),
        "norm": st.booleans(),
        "mask_input": st.booleans(),
        "embedded": st.none()
        | st.tuples(st.sampled_from([1, 8]), st.integers(1, 2), st.booleans()),
        "weighted": st.booleans(),
        "open_sticks": st.sampled_from([0, 2, 3]),
    }
)
STICKS = [
    {},
    # Without a KL the sticks' gradient is the masks' alone, and saturated masks pass none.
    {"sticks_objective": (0.0,), "open_stick": UNSATURATED},
    {"sticks_objective": (1.0, 70.0, 0)},
    {"sticks_objective": (0.5, 300.0, 2)},
]


@settings(max_examples=30)
@given(seed=st.integers(0, 2**16), options=CASES, sticks=st.sampled_from(STICKS))
def test_loss_statistics_and_every_gradient(isa, seed, options, sticks):
    torch.manual_seed(seed)
    case = Ensemble(**options, **sticks)
    assert_matches_reference(case.loss, case.parameters)


@pytest.mark.parametrize(
    "options",
    [
        {"members": 2, "samples": 1, "embedded": (2, 2, True), "weighted": True},
        {"likelihood": "categorical", "mask_input": True, "sticks_objective": (1.0, 90.0, 1)},
        {"width": 131, "dense": 140, "rows": 19, "samples": 2},
    ],
    ids=str,
)
def test_on_every_backend(fused, options):
    case = Ensemble(**options)
    assert_matches_reference(case.loss, case.parameters)


def test_saturated_masks_give_the_sticks_no_gradient(isa):
    torch.manual_seed(0)
    options = {"samples": 1, "rows": 16, "width": 3, "dense": 1, "norm": False}
    case = Ensemble(sticks_objective=(0.0,), open_stick=SATURATED, **options)
    got, exact = (
        torch.stack(
            evaluate(case.loss, case.parameters, dtype)[-len(case.parameters) :][case.stick_numbers]
        )
        for dtype in (torch.float32, torch.float64)
    )
    assert not got.any()
    assert 0 < exact.abs().max() < 1e-12


@pytest.mark.parametrize("rows", [0, 1])
def test_a_member_with_no_row_or_one(isa, rows):
    case = Ensemble(members=2, weighted=True, embedded=(3, 1, False))
    case.weights[:, 0] = torch.arange(37) < rows
    got, exact = (evaluate(case.loss, case.parameters, t) for t in (torch.float32, torch.float64))
    torch.testing.assert_close(got, exact, check_dtype=False, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"width": 150}, {"members": 5, "embedded": (8, 2, True), "weighted": True}], ids=str
)
def test_threads_change_nothing(options):
    case, results = Ensemble(**{"rows": 700, "width": 64} | options), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(evaluate(case.loss, case.parameters))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def bound_case(case):
    parameters = [nn.Parameter(tensor.clone()) for tensor in case.parameters]
    return parameters, *case.bind(parameters)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Ensemble(members=2, embedded=(2, 1, True), open_sticks=0),
        lambda: Graph(2, ["blocks", "sticks"], rows=50),
        lambda: FaintBlocks(0, "activation", rows=50, width=6),
    ],
)
def test_a_later_batch_finds_nothing_stale(poisoned, make):
    _, network, objective, whole, _ = bound_case(make())
    reused = SF.NetworkLoss(network, objective).kernel
    for i in range(30):
        batch = whole._replace(x=whole.x[i:], y=whole.y[i:], seeds=whole.seeds + i)
        fresh = SF.NetworkLoss(network, objective).kernel
        assert reused(batch) == fresh(batch)
        assert all(map(torch.equal, reused.gradients, fresh.gradients))


def assert_predicts_as_the_reference(case):
    masks = case.random_masks()
    got, exact = case.predict(masks, torch.float32), case.predict(masks, torch.float64)
    assert (got - exact).abs().max() < 2e-6 * exact.abs().max()
    assert torch.equal(case.predict(masks, torch.float32, slice(3, 5)), got[:, :, 3:5])


@settings(max_examples=20)
@given(seed=st.integers(0, 2**16), options=CASES)
def test_prediction(isa, seed, options):
    torch.manual_seed(seed)
    rows = 2 * options["rows"] + 1
    assert_predicts_as_the_reference(Ensemble(**options | {"rows": rows}, fixed=True))


def test_an_embedding_that_reaches_past_its_table_is_refused():
    case = Ensemble(embedded=(2, 1, False))
    case.operations[0].embedding.last.add_(1)
    with pytest.raises(ValueError, match="must stay within"):
        case.loss(*case.parameters)


@pytest.mark.parametrize("function", ops.FUNCTIONS)
def test_each_function(isa, function):
    case = Graph(0, ["activate"], function=function)
    case.x *= 1 if function == "exp" else 3
    assert_matches_reference(case.loss, case.parameters)


def assert_kernel_matches_reference(case):
    _, network, objective, _, _ = bound_case(case)
    assert SF.NetworkLoss(network, objective).kernel is not None
    assert_matches_reference(case.loss, case.parameters)


@pytest.mark.parametrize("kind", [*Graph.PLAIN, *Graph.RANDOM, "log_softmax", "transposed"])
def test_each_operation(isa, kind):
    for seed in range(2):
        assert_kernel_matches_reference(Graph(seed, [kind]))


@pytest.mark.parametrize("kind", ["dropout", "blocks", "bernoulli", "concrete", "ibp"])
def test_masks_on_every_backend(fused, kind):
    case = Graph(3, [kind], rows=16, width=6)
    assert_matches_reference(case.loss, case.parameters)


def random_graph(seed, kinds=Graph.PLAIN + Graph.RANDOM, **options):
    chosen = torch.randint(len(kinds), (4,), generator=torch.Generator().manual_seed(seed))
    return Graph(seed, [kinds[i] for i in chosen], **options)


def seeds(quick, full):
    return [pytest.param(i, marks=[pytest.mark.full] * (i >= quick)) for i in range(full)]


@pytest.mark.parametrize("seed", seeds(8, 100))
def test_random_graphs(isa, seed):
    assert_kernel_matches_reference(random_graph(seed))


@pytest.mark.parametrize("seed", seeds(8, 40))
def test_random_graphs_predict(isa, seed):
    kinds = *Graph.PLAIN, "sticks", "blocks", "ones"
    assert_predicts_as_the_reference(random_graph(seed, kinds, rows=150, fixed=True))


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_threads_change_nothing_in_random_graphs(seed):
    assert_threads_change_nothing(random_graph(seed, rows=250, width=130))


@pytest.mark.parametrize("seed", seeds(4, 20))
@pytest.mark.long_grid
def test_siblings_share_their_products_under_layer_norm(isa, seed):
    assert_kernel_matches_reference(NormalisedSiblings(seed, width=37 + 11 * seed))


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_threads_change_nothing_under_layer_norm(seed):
    assert_threads_change_nothing(NormalisedSiblings(seed, rows=250, width=130))


@pytest.mark.parametrize("width", [5, 130])
@pytest.mark.parametrize("ending", FaintBlocks.ENDINGS)
@pytest.mark.long_grid
def test_a_blocks_last_layer_makes_only_the_live_units(isa, ending, width):
    assert_kernel_matches_reference(FaintBlocks(width, ending, width=width))
    assert_predicts_as_the_reference(FaintBlocks(width, ending, width=width, fixed=True))


@pytest.mark.parametrize("seed", seeds(2, 8))
def test_threads_change_nothing_in_faint_blocks(seed):
    assert_threads_change_nothing(FaintBlocks(seed, "residual", rows=250, width=130))


def test_threads_change_nothing_in_a_softmax_or_a_transposed_layer():
    kinds = ["log_softmax", "transposed", "sticks", "log_softmax"]
    assert_threads_change_nothing(Graph(0, kinds, rows=250, width=130))


def assert_threads_change_nothing(case):
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(evaluate(case.loss, case.parameters))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def train(case, *, cuts=(4,), numbered=True, hold=0, change=lambda steps, parameters: None):
    """Take four steps, in calls that end at `cuts`. Return their terms and every tensor."""
    parameters, network, objective, batch, statistics = bound_case(case)
    optimizer = LayerwiseOptimizer(nn.ParameterList(parameters), "sgd", 0.1, 0.9, parameters[:hold])
    loss, generator = SF.NetworkLoss(network, objective), torch.Generator().manual_seed(0)
    batches = [torch.randperm(len(batch.x), generator=generator)[:size] for size in (16, 13, 16, 9)]
    terms = []
    for start, stop in zip((0, *cuts), cuts, strict=False):
        rows, count = torch.cat(batches[start:stop]), stop - start
        data = [t if t is None or numbered else t[rows] for t in batch[:3]]
        steps = ops.Steps(
            *data,
            rows=rows if numbered else None,
            sizes=[len(part) for part in batches[start:stop]],
            seeds=batch.seeds + torch.arange(start, stop)[:, None],
            learning_rates=[0.01 / (1 + step) for step in range(start, stop)],
            kl_weights=[0.01] * count,
            factors=[
                torch.cat([f[:, part].flatten() for part in batches[start:stop]])
                for f in batch.factors
            ],
        )
        change(steps, parameters)
        terms += loss.train(steps, optimizer)
    return torch.tensor(terms), *(tensor.detach() for tensor in parameters), *statistics


TRAINED = {
    "ensemble": lambda: Ensemble(members=2, embedded=(2, 1, True), weighted=True),
    "classes": lambda: Ensemble(likelihood="categorical", mask_input=True),
    "dropout": lambda: Graph(1, ["dropout", "sticks", "dropout"], rows=40),
    "blocks": lambda: Graph(5, ["blocks"], rows=40),
}


@pytest.mark.parametrize("name", TRAINED)
def test_many_steps_in_one_call(isa, name):
    case = TRAINED[name]()
    together = train(case, hold=1)
    assert torch.equal(together[1], case.parameters[0])
    for other in (train(case, hold=1, cuts=(1, 3, 4)), train(case, hold=1, numbered=False)):
        assert all(map(torch.equal, together, other))
    with fastsb.backend("reference"):
        torch.testing.assert_close(together, train(case, hold=1), rtol=2e-4, atol=2e-5)


def test_training_stops_before_the_update_of_a_loss_that_is_not_finite():
    def spoil(steps, _):
        steps.x[steps.sizes[0] + steps.sizes[1]] = math.nan

    case = Ensemble(norm=False)
    terms, *parameters = train(case, numbered=False, change=spoil)
    assert terms[:, 0].isfinite().tolist() == [True, True, False]
    assert all(map(torch.equal, parameters, train(case, cuts=(2,))[1:]))


def test_invalid_sticks_and_rows_past_the_data_are_refused():
    case = Ensemble()
    with pytest.raises(InvalidSticksError):
        train(case, change=lambda _, own: own[case.stick_numbers][0].data.fill_(math.inf))
    for row in (-1, len(case.x)):
        with pytest.raises(ValueError, match="row numbers must lie between 0 and 36"):
            train(case, change=lambda steps, _, row=row: steps.rows[5:6].fill_(row))
