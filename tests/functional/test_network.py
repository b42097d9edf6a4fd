"""The whole network as one operation, against its reference in float64."""

import pytest
import torch

import fastsb.functional as SF
from fastsb.kernels.arguments import (
    LIKELIHOODS,
    Batch,
    Embedding,
    Layers,
    Network,
    NetworkParameters,
    Objective,
    SticksObjective,
)
from tests.helpers import assert_matches_reference, evaluate, fresh_stats
from tests.property_based import given, settings, st

LAYERS = 4
SATURATED, UNSATURATED = (4.0, -1.0), (1.5, 0.5)  # ln a and ln b of an open stick


def embedding(dense, channels, grids, noisy):
    """Of a number read on `grids` of 7 and 3 bins, and of a category of 4 levels."""
    bins = torch.tensor([[7, 3], [4, 4]])[:, :grids]
    rates = torch.tensor([[0.3], [0.1]]).expand_as(bins) * noisy
    spec = Embedding(
        dense=dense,
        channels=channels,
        whitener=torch.randn(dense, dense) / 3 if noisy else None,
        jitter=0.2 * noisy,
        columns=torch.tensor([dense, dense + 1]),
        first=(bins + 1).flatten().cumsum(0).view(bins.shape) - bins - 1,
        last=bins - 1,
        stretch=bins / torch.tensor([[8], [4]]),
        strength=torch.full(bins.shape, 0.5),
        dropout=rates,
        divisor=1 - rates,
    )
    return spec, int((bins + 1).sum())


class Case:
    def __init__(
        self,
        *,
        likelihood="gaussian",
        members=1,
        samples=3,
        rows=37,
        width=21,
        dense=5,
        outputs=2,
        norm=True,
        mask_input=False,
        embedded=None,
        weighted=False,
        open_sticks=2,
        sticks_objective=(),
        open_stick=SATURATED,
    ):
        self.sticks_objective = SticksObjective(*sticks_objective)
        outputs = 1 if likelihood == "residual_scale" else outputs
        mask_input, self.norm = mask_input and members == 1 and not embedded, norm
        self.spec, knots = embedding(dense, *embedded) if embedded else (None, 0)
        self.x = torch.randn(rows, dense)
        weight = torch.randn(members, width, dense) / 2
        extra = {"log_scale": torch.tensor(-0.2)} if likelihood == "gaussian" else {}
        if self.spec:
            codes = torch.rand(rows, 1) * 8, torch.randint(5, (rows, 1))
            self.x = torch.cat([self.x, *codes], 1)
            weight = torch.randn(members, dense + 2 * embedded[0], width) / 3
            extra["table"] = torch.randn(knots, members * embedded[0])
            extra["log_gain"] = torch.randn(members * (dense + 2)) / 3

        def units(*shape):
            return (
                0.3 * torch.randn(shape),
                0.7 + 0.1 * torch.randn(shape),
                0.3 * torch.randn(shape),
            )

        def stack():
            weight = torch.randn(LAYERS, width, width) / width**0.5
            return Layers(weight, *units(LAYERS, width)[: 1 + 2 * norm])

        is_open = torch.arange(LAYERS + mask_input) < open_sticks
        log_a, log_b = open_stick
        self.parameters = NetworkParameters(
            input=Layers(weight, *units(members * width)[: 1 + 2 * (mask_input and norm)]),
            stacks=[stack() for _ in range(members)],
            head_weight=torch.randn(members, outputs, width) / width**0.5,
            head_bias=torch.randn(members * outputs),
            log_a=torch.where(is_open, log_a, 0.0),
            log_b=torch.where(is_open, log_b, 1.0),
            **extra,
        )
        self.mask_input, self.objective = mask_input, Objective(likelihood, samples)
        classes = likelihood == "categorical"
        self.y = torch.randint(outputs, (rows,)) if classes else torch.randn(rows, outputs)
        weights = (torch.rand(rows, members) + 0.5) * (torch.rand(rows, members) < 0.7)
        self.weights = weights if weighted and not mask_input else None

    def network(self, tensors):
        given, dtype, width = iter(tensors), tensors[0].dtype, self.parameters.head_weight.shape[2]
        own, spec = self.parameters.map(lambda _: next(given)), self.spec
        if spec and spec.whitener is not None:
            spec = spec._replace(whitener=spec.whitener.to(dtype))
        first = *fresh_stats(width, dtype=dtype)[:2], torch.tensor(0)
        return Network(
            own,
            stats=[
                fresh_stats(LAYERS, width, dtype=dtype) if self.norm else None for _ in own.stacks
            ],
            inputs=self.x.shape[1],
            cutoff=1e-4,
            slope=0.5,
            temperature=0.1,
            prior=(1.1, 2.0),
            mask_input=self.mask_input,
            input_stats=first if own.input.gain is not None else None,
            embedding=spec,
            sticks_objective=self.sticks_objective,
        )

    def loss(self, *tensors):
        """The loss, its KL term, and the running statistics."""
        net, dtype = self.network(tensors), tensors[0].dtype
        y = self.y.to(dtype) if self.y.is_floating_point() else self.y
        weights = self.weights if self.weights is None else self.weights.to(dtype)
        batch = Batch(self.x.to(dtype), y, weights, torch.tensor(2**61 + 5), kl_weight=0.01)
        stats = [t for own in (*net.stats, net.input_stats) if own for t in own]
        return *SF.NetworkLoss(net, self.objective)(batch), *stats


CASES = st.fixed_dictionaries(
    {
        "likelihood": st.sampled_from(LIKELIHOODS),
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
    case = Case(**options, **sticks)
    assert_matches_reference(case.loss, case.parameters.tensors())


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
    case = Case(**options)
    assert_matches_reference(case.loss, case.parameters.tensors())


def test_saturated_masks_give_the_sticks_no_gradient(isa):
    torch.manual_seed(0)
    options = {"samples": 1, "rows": 16, "width": 3, "dense": 1, "norm": False}
    case = Case(sticks_objective=(0.0,), open_stick=SATURATED, **options)
    got, exact = (
        torch.stack(evaluate(case.loss, case.parameters.tensors(), dtype)[-3:-1])  # ln a and ln b
        for dtype in (torch.float32, torch.float64)
    )
    assert not got.any()
    assert 0 < exact.abs().max() < 1e-12


@pytest.mark.parametrize("rows", [0, 1])
def test_a_member_with_no_row_or_one(isa, rows):
    case = Case(members=2, weighted=True, embedded=(3, 1, False))
    case.weights[:, 0] = torch.arange(37) < rows
    got, exact = (
        evaluate(case.loss, case.parameters.tensors(), t) for t in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(got, exact, check_dtype=False, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"width": 150}, {"members": 5, "embedded": (8, 2, True), "weighted": True}], ids=str
)
def test_threads_change_nothing(options):
    case, results = Case(**{"rows": 700, "width": 64} | options), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(evaluate(case.loss, case.parameters.tensors()))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_a_later_batch_finds_nothing_stale(poisoned):
    case = Case(members=2, embedded=(2, 1, True), open_sticks=0)
    net = case.network(case.parameters.tensors())
    reused = SF.NetworkLoss(net, case.objective).kernel
    for seed in range(30):
        batch = Batch(case.x[seed:], case.y[seed:], None, torch.tensor(seed), 0.01)
        fresh = SF.NetworkLoss(net, case.objective).kernel
        assert reused(batch) == fresh(batch)
        assert all(map(torch.equal, reused.gradients, fresh.gradients))


@settings(max_examples=20)
@given(seed=st.integers(0, 2**16), options=CASES)
def test_prediction(isa, seed, options):
    torch.manual_seed(seed)
    case = Case(**options | {"rows": 2 * options["rows"] + 1})
    shape = options["members"], 4, LAYERS + case.mask_input, options["width"]
    masks = (torch.rand(shape) < torch.tensor([0.97, 0.9, 0.3, 0.0, 0.1])[: shape[2], None]).float()
    masks[:, 0] *= 0.8

    @torch.no_grad()
    def predict(dtype, rows=slice(None)):
        net = case.network([t.to(dtype) for t in case.parameters.tensors()])
        for mean, var, count in filter(None, net.stats):
            mean += 0.2
            var += 0.5
            count[:, 1:] = 1
        return SF.network_outputs(net, case.x[rows].to(dtype), masks.to(dtype))

    got, exact = predict(torch.float32), predict(torch.float64)
    assert (got - exact).abs().max() < 2e-6 * exact.abs().max()
    assert torch.equal(predict(torch.float32, slice(3, 5)), got[:, :, 3:5])


def test_an_embedding_that_reaches_past_its_table_is_refused():
    case = Case(embedded=(2, 1, False))
    case.spec = case.spec._replace(last=case.spec.last + 1)
    with pytest.raises(ValueError, match="must stay within"):
        case.loss(*case.parameters.tensors())
