"""The latencies in a report, on a clock that only the models advance."""

import itertools
import time

import pytest
import torch

from fastsb.io import latencies


@pytest.fixture
def model_taking(monkeypatch):
    """Return a maker of models whose calls take the given seconds, and then the last of them."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def make(*seconds):
        durations = itertools.chain(seconds, itertools.repeat(seconds[-1]))

        def model(x):
            now[0] += next(durations)
            return x

        return model

    return make


@pytest.mark.parametrize("usual", [0.001, 0.02, 0.2, 5.0])
def test_a_slow_first_call_does_not_count(model_taking, usual):
    (result,) = latencies([model_taking(usual + 0.3, usual)], torch.zeros(4, 2), [4])
    assert result == {4: pytest.approx(1000 * usual)}


def test_one_disturbed_round_does_not_count(model_taking):
    models = model_taking(0.09), model_taking(0.02, 0.07, 0.02)
    results = latencies(models, torch.zeros(4, 2), [4])
    assert results == [{4: pytest.approx(90)}, {4: pytest.approx(20)}]


def test_a_very_slow_model_is_called_only_twice(model_taking):
    latencies([model_taking(5.0)], torch.zeros(4, 2), [4])
    assert time.perf_counter() == 10
