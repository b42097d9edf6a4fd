"""`fit` on a Dataset or a DataLoader."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import fastsb
from fastsb.models import MLP
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict
from tests.pytorch.graphs import Encoder, tokens
from tests.training.watching import before_each_step, interrupting_epoch

X = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] * X[:, 1]
ROWS = TensorDataset(X, Y)


class Stream(IterableDataset):
    def __init__(self, make=lambda: iter(ROWS)):
        self.make = make

    def __iter__(self):
        return self.make()


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.01 * torch.randn(2) + 0.01 * random.random() * self.unseeded, y

    unseeded = False


def shuffled():
    return (ROWS[i] for i in torch.randperm(len(ROWS)))


DATA = {
    "dataset": lambda: Noisy(X, Y),
    "loader": lambda: DataLoader(Noisy(X, Y), 10, shuffle=True),
    "own generator": lambda: DataLoader(ROWS, 10, shuffle=True, generator=torch.Generator()),
    "stream": Stream,
    "shuffled stream": lambda: DataLoader(Stream(shuffled), 10),
    "batches": lambda: [*DataLoader(ROWS, 10)],
}


def trained(*data, **options):
    torch.manual_seed(0)
    model, options = MLP(2, width=16), {"epochs": 10, "batch_size": 10, "seed": 0} | options
    return model, fit(model, GaussianLikelihood(), *data, **options)


@pytest.fixture
def seen():
    """For each step: its targets, whether it held rows out, their targets, and the rows."""
    found = []

    def noting(run, x, y):
        held_out = [t for _, t in run.course._held_out._parts[0]._pairs] if run.course else [y[:0]]
        sets = ({*t.flatten().tolist()} for t in (y, torch.cat(held_out)))
        found.append((next(sets), run.course and run.course.holds_out, next(sets), run.rows))

    with before_each_step(noting):
        yield found


def test_a_dataset_trains_exactly_as_its_arrays():
    model, history = trained(ROWS, validation=ROWS, depth_search=False)
    expected = trained(X, Y, validation=(X, Y), depth_search=False)
    torch.testing.assert_close(model.state_dict(), expected[0].state_dict(), rtol=0, atol=0)
    assert history.loss == expected[1].loss
    assert history.validation_loss == pytest.approx(expected[1].validation_loss, rel=1e-5)


@pytest.mark.parametrize("name", DATA)
@pytest.mark.long_grid
def test_a_resumed_run_equals_an_unbroken_one(name, tmp_path):
    options = {"validation": DataLoader(TensorDataset(X[:30] + 0.1, Y[:30]), 16)}
    whole, history = trained(DATA[name](), **options)
    assert history.loss[-1] < history.loss[0]
    options |= {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with interrupting_epoch(2), pytest.raises(KeyboardInterrupt):
        trained(DATA[name](), **options)
    with pytest.raises(ValueError, match="another run: its data"):
        trained(TensorDataset(X, -Y), **options)
    resumed, _ = trained(DATA[name](), **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_augmentation_that_no_seed_fixes_does_not_stop_a_resume(tmp_path):
    (data := Noisy(X, Y)).unseeded = True
    assert len({str(trained(data, checkpoint=tmp_path / "run")[1]) for _ in range(2)}) == 1


@pytest.mark.parametrize("name", DATA)
def test_the_search_never_trains_on_its_held_out_rows(name, seen):
    trained(DATA[name]())
    assert len(seen) == 100
    held_out = seen[0][2]
    assert (len(held_out), seen[0][3]) == (20, 100)
    assert not any(y & held_out for y, holds_out, *_ in seen if holds_out)
    assert set().union(*(y for y, *_ in seen[-10:])) == {*Y.tolist()}


def test_rows_that_a_sampler_leaves_out_are_never_read(seen):
    trained(DataLoader(ROWS, 10, sampler=SubsetRandomSampler(range(0, 100, 2))))
    assert set().union(*(y | held_out for y, _, held_out, _ in seen)) == {*Y[::2].tolist()}
    assert seen[0][3] == 50


def test_the_search_scores_the_validation_rows_if_it_can_recognise_no_others(seen):
    generator = random.Random(0)
    stream = Stream(lambda: (Noisy(X, Y)[i] for i in generator.sample(range(100), 100)))
    trained(stream, validation=(X[:15], Y[:15] + 1))
    assert seen[0][2] == {*(Y[:15] + 1).tolist()}
    assert set().union(*(y for y, *_ in seen[:10])) == {*Y.tolist()}


def test_an_endless_stream_needs_only_its_size(seen):
    trained(Stream(lambda: itertools.cycle(ROWS)), dataset_size=200, epochs=3)
    assert (len(seen), seen[0][3]) == (60, 200)


def test_torch_s_generator_is_left_as_it_was():
    model, state = MLP(2, width=4), torch.get_rng_state()
    fit(
        model, GaussianLikelihood(), DATA["loader"](), epochs=1, validation=DATA["loader"](), seed=0
    )
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_batches_of_several_inputs_and_lengths(as_tuple):
    def collate(rows):
        x, y = tokens(len(rows), length=random.randint(3, 6))
        return [*x.values()] if as_tuple else x, y

    model, likelihood, (x, y) = Encoder(1), CategoricalLikelihood(), tokens(50)
    fit(model, likelihood, DataLoader(range(200), 40, collate_fn=collate), epochs=12, num_samples=1)
    assert torch.equal(predict(model, likelihood, x, num_samples=4).probs.argmax(1), y)
    assert fastsb.summary(model).stacks[0].trained


@pytest.mark.full
def test_workers_change_nothing():
    losses = [trained(DataLoader(ROWS, 10, True, num_workers=n), epochs=5)[1].loss for n in (0, 1)]
    assert losses[0] == losses[1]


def test_batches_take_the_dtype_of_the_model():
    assert trained(TensorDataset(X.double(), Y.double()), epochs=1)[1] == trained(ROWS, epochs=1)[1]


def test_a_late_batch_is_checked_too():
    y = Y.clone().index_fill(0, torch.tensor(98), torch.nan)
    with pytest.raises(ValueError, match="y must be finite"):
        trained(DataLoader(TensorDataset(X, y), 10), depth_search=False)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (
            lambda: [DataLoader(X, 10)],
            TypeError,
            r"must yield pairs \(inputs, target\), got a Tensor",
        ),
        (lambda: [TensorDataset(X)], TypeError, "must yield pairs.*got a list of 1"),
        (lambda: [TensorDataset(X, X, Y)], TypeError, "got a list of 3; put several inputs in a"),
        (lambda: [DataLoader([{"x": X[0], "y": Y[0]}], 10)], TypeError, "got a dict of 2"),
        (lambda: [TensorDataset(X[:0], Y[:0])], ValueError, "must yield pairs.*yielded none"),
        (lambda: [Stream(iter(ROWS).__iter__)], ValueError, "starts afresh each time"),
        (lambda: [iter(DataLoader(ROWS, 10))], TypeError, "must be iterable more than once"),
        (lambda: [X], TypeError, "fit needs y, unless x is a Dataset or a DataLoader"),
        (lambda: [X.tolist()], TypeError, "fit needs y"),
        (lambda: [ROWS, Y], TypeError, "y must be left out"),
        (
            lambda: [DataLoader(ROWS, 4)],
            ValueError,
            "batch_size must be the DataLoader's, 4, got 10",
        ),
    ],
)
def test_errors(data, error, message):
    with pytest.raises(error, match=message):
        trained(*data())
