"""One model that predicts for several Python threads at once."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastsb
from tests.compression.nets import compressed, make


def same_in_threads(predict):
    alone = [predict(i) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for i, result in enumerate(pool.map(predict, [*range(4)] * 10)):
            assert np.array_equal(result, alone[i % 4])


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("kind", ["mlp", "convnet", "conv", "blocks"])
def test_sampling(kind, training):
    model, x = make(kind)
    before = copy.deepcopy(model.train(training).state_dict())
    same_in_threads(lambda i: fastsb.sample(model, x[: 20 + 9 * i], 3, seed=i))
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert {module.training for module in model.modules()} == {training}


def test_a_compressed_model():
    model, x = make("conv")
    small = compressed(model, x).requires_grad_(False)
    same_in_threads(lambda i: small(x[: 40 + 9 * i]))


def test_an_estimator():
    x = np.random.default_rng(0).normal(size=(60, 3))
    estimator = fastsb.SBRegressor(steps=20, random_state=0).fit(x, x[:, 0])
    same_in_threads(lambda i: estimator.predict(x[i:]))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_first_thread_to_finish_leaves_the_model_as_the_second_needs_it(compiled):
    first_in, second_in, first_out, modes = *(threading.Event() for _ in range(3)), []

    class Waiting(nn.Module):
        def forward(self, x):
            if x.sum():
                second_in.set()
                first_out.wait(10)
            else:
                first_in.set()
                second_in.wait(0.3 if compiled else 10)  # compiled models take turns
            modes.append(self.training)
            return x

    model = torch.compile(Waiting(), backend="eager") if compiled else Waiting()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(fastsb.sample, model, torch.zeros(1, 1), 1)
        first_in.wait(10)
        second = pool.submit(fastsb.sample, model, torch.ones(1, 1), 1)
        first.result()
        first_out.set()
        second.result()
    assert (modes, model.training) == ([False, False], True)
    if compiled:
        assert torch._dynamo.eval_frame._stance.stance == "default"
