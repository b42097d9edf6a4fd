"""`fit` only iterates a loader, and still holds rows out, repeats and resumes."""

import gc
import itertools
import math
import multiprocessing
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate

import fastsb
from fastsb.training import CategoricalLikelihood, _held_out, fit
from tests.training.loaders import (
    LOADERS,
    ROWS,
    SEEDED,
    UNSEEDED,
    CountingEpochs,
    Noting,
    Rows,
    Stream,
    X,
    Y,
    numbers,
    torch_noise,
    train,
)


def assert_held_out(model, fewest=10):
    """The rows that the search scored are in none of the first steps, and are in the last fifth."""
    held_out, joining = {*model._scored}, math.ceil(0.8 * len(model._steps))
    assert fewest <= len(held_out) <= 20
    assert not held_out & {*model.rows_of(slice(joining))}
    assert len({*model.rows_of(slice(joining))}) > 2 * len(held_out)
    last = model.rows_of(slice(joining, None))
    # The last steps of a short run may be less than a pass.
    expected = len(held_out) * min(len({*last}) / ROWS, 1)
    assert len(held_out & {*last}) > 0.8 * expected


@pytest.mark.parametrize("name", LOADERS)
def test_the_search_does_not_train_on_the_rows_that_it_scores(name):
    assert_held_out(train(LOADERS[name](Y))[0])


@pytest.mark.parametrize("batch_size", [1, 2, 100])
@pytest.mark.parametrize("noise", [None, torch_noise])
def test_nor_at_any_batch_size(batch_size, noise):
    loader = DataLoader(Rows(noise=noise), batch_size, shuffle=True)
    assert_held_out(train(loader, epochs=max(batch_size // 2, 2))[0])


def test_nor_within_one_long_epoch_that_repeats_rows():
    sampler = WeightedRandomSampler(torch.ones(ROWS), 15 * ROWS)
    assert_held_out(train(DataLoader(Rows(), 10, sampler=sampler), epochs=1)[0])


def test_a_pass_that_does_not_fit_in_memory_is_repeated_in_part(monkeypatch):
    monkeypatch.setattr(_held_out, "MEMORY_BYTES", 1000)
    model, _ = train(UNSEEDED["private order, noisy"](Y))
    assert_held_out(model)
    assert len({*model.rows_of(slice(8, 24))}) == 50


@pytest.mark.parametrize("name", ["shuffled", "private order"])
def test_unchanged_rows_are_shuffled_afresh_during_the_search(name):
    model, _ = train(LOADERS[name](Y))
    first, second = model.rows_of(slice(10)), model.rows_of(slice(10, 20))
    assert (first != second, {*first}, len({*first})) == (True, {*second}, 80)
    assert {*map(len, model._steps[:20])} == {10}


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.full)])
def test_augmentation_is_drawn_afresh_during_the_search(workers):
    model, _ = train(DataLoader(Rows(noise=torch_noise), 10, True, num_workers=workers))
    first, second = torch.cat(model._steps[1:10]), torch.cat(model._steps[11:20])
    assert numbers(first) == numbers(second)
    assert (first[:, 2] != second[:, 2]).all()


def test_data_of_few_distinct_rows_lose_none_of_them():
    rows = [(X[row % 8], Y[row % 8]) for row in range(400)]
    for sampler in (None, WeightedRandomSampler(torch.ones(400), 400)):
        model, _ = train(DataLoader(rows, 40, sampler=sampler))
        assert len({*model.rows_of(slice(10))}) == 8


def test_the_model_sees_no_batch_that_mixes_the_loaders_groups():
    order = X[:, 0].argsort().tolist()
    groups, collated = [order[start : start + 10] for start in range(0, ROWS, 10)], []

    def collate(rows):
        collated.append(numbers((batch := default_collate(rows))[0]))
        return batch

    def check(module, inputs):
        assert len({row // 10 for row in numbers(inputs[0])}) == 1

    (model := Noting()).register_forward_pre_hook(check)
    assert_held_out(train(DataLoader(Rows(), batch_sampler=groups, collate_fn=collate), model)[0])
    assert {*map(tuple, collated)} == {(*range(start, start + 10),) for start in range(0, ROWS, 10)}


@pytest.mark.parametrize("batches", ["buckets", "single rows"])
def test_signals_of_several_lengths_are_learned(batches):
    rows = [(torch.randn(2, 8 + 4 * (i // 32)) + i % 2, i % 2) for i in range(64)]
    buckets = [[*range(start, start + 8)] for start in range(0, 64, 8)]
    options = {"batch_sampler": buckets} if batches == "buckets" else {"shuffle": True}
    stack, pool = fastsb.nn.AdaptiveDepthConv1d(4, 2), nn.AdaptiveAvgPool1d(1)
    head = nn.BatchNorm1d(4), nn.Linear(4, 2)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), stack, pool, nn.Flatten(), *head)
    loader = DataLoader(rows, **options)
    fit(model, CategoricalLikelihood(), loader, epochs=128 // len(loader), num_samples=1)
    assert fastsb.summary(model).stacks[0].trained
    assert sum(int(model(x[None]).argmax()) == y for x, y in rows) >= 56


def test_every_pass_is_read_to_its_end():
    model, _ = train(DataLoader(Rows(), 10, sampler=CountingEpochs()), depth_search=False)
    assert len({(*model.rows_of(slice(step, step + 10)),) for step in range(0, 60, 10)}) == 6


def test_persistent_workers_are_started_once_and_outlive_the_fit():
    starts = multiprocessing.Value("i", 0)

    def count(_):
        starts.value += 1

    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Rows(noise=torch_noise), 10, True, worker_init_fn=count, **options)
    assert_held_out(train(loader)[0])
    assert (len([*loader]), starts.value, loader.generator) == (10, 1, None)


@pytest.mark.parametrize("name", ["dataset", "shuffled", "padded", "private order, noisy"])
def test_nothing_keeps_the_data_alive_after_the_fit(name, tmp_path):
    gc.disable()
    try:
        reference = weakref.ref(data := LOADERS[name](Y))
        train(data, checkpoint=tmp_path / "run")
        del data
        assert reference() is None
    finally:
        gc.enable()


def global_draws():
    return random.random(), np.random.rand(), float(torch.rand(()))


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@pytest.mark.parametrize("name", ["dataset", "numpy noise", "python noise", "shuffle buffer"])
def test_the_seed_alone_decides_a_run_and_the_global_generators_are_put_back(name):
    losses = []
    for global_seed, seed in [(1, 0), (2, 0), (2, 1)]:
        model = Noting()
        seed_globals(global_seed)
        losses.append(train(SEEDED[name](Y), model, epochs=2, seed=seed)[1].loss)
        after = global_draws()
        seed_globals(global_seed)
        assert after == global_draws()
    assert losses[0] == losses[1] != losses[2]


@pytest.fixture
def saving(tmp_path, monkeypatch):
    """These options save after every step, without waiting for the disk."""
    monkeypatch.setattr("os.fsync", lambda _: None)
    return {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}


def interrupt(data, stop_at, **options):
    with pytest.raises(KeyboardInterrupt):
        train(data, Noting(stop_at), **options)


@pytest.mark.parametrize("name", SEEDED)
@pytest.mark.long_grid
def test_a_run_resumes_exactly_from_within_an_epoch(name, saving):
    whole, history = train(SEEDED[name](Y))
    for stop_at in (4, 13):  # The second run stops within the search, and in another epoch.
        interrupt(SEEDED[name](Y), stop_at, **saving)
    resumed, resumed_history = train(SEEDED[name](Y), checkpoint=saving["checkpoint"])
    assert (len(resumed._steps), resumed_history) == (len(whole._steps) - 3 - 12, history)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_one_long_epoch_keeps_its_work_and_is_not_read_in_advance(saving):
    read = []

    def endless():
        for row in itertools.cycle(range(ROWS)):
            read.append(row)
            yield X[row], Y[row]

    options = saving | {"epochs": 1, "dataset_size": 2000}
    interrupt(Stream(endless), 11, **options)
    assert len(read) < 1000
    resumed, history = train(Stream(endless), **options | {"checkpoint_seconds": 30})
    assert (len(resumed._steps), history) == (
        190,
        train(Stream(endless), epochs=1, dataset_size=2000)[1],
    )


@pytest.mark.parametrize("depth_search", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_a_checkpoint_is_refused_once_a_label_is_corrected(name, depth_search, tmp_path):
    options = {"checkpoint": tmp_path / "run", "epochs": 6 if depth_search else 1}
    model, history = train(LOADERS[name](Y), **options)
    stored, corrected = options["checkpoint"].read_bytes(), Y.clone()
    # A sampler that draws with replacement leaves out some rows, and those do not matter.
    row = X[:, 0].argsort()[(model._scored or model.rows_of(slice(1)))[3]]
    corrected[row] = 1 - corrected[row]
    with pytest.raises(ValueError, match="another run: its data"):
        train(LOADERS[name](corrected), **options)
    assert options["checkpoint"].read_bytes() == stored
    again, same_history = train(LOADERS[name](Y), **options)
    assert (again._steps, same_history) == ([], history)


def test_or_two_labels_are_swapped_or_an_input_or_the_validation_rows_change(tmp_path):
    def run(x=X, y=Y, validation_y=Y):
        validation = DataLoader(Rows(validation_y), 30)
        loader = DataLoader(TensorDataset(x, y), 10, shuffle=True)
        return train(loader, epochs=1, validation=validation, checkpoint=tmp_path / "run")

    run()
    swapped, moved = Y.clone(), X.clone()
    swapped[[int(Y.argmin()), int(Y.argmax())]] = torch.tensor([1, 0])
    moved[77, 2] += 1e-3
    for change in ({"y": swapped}, {"x": moved}, {"validation_y": swapped}):
        with pytest.raises(ValueError, match="another run: its data"):
            run(**change)
