"""The estimators leave their work to the kernels, in few calls."""

import pickle

import numpy as np
import pytest

from fastsb import SBClassifier, SBRegressor
from fastsb.estimators import _cross_fitting
from fastsb.estimators._network import FittedEnsemble
from fastsb.kernels import cpu
from tests.estimators.data import QUICK, band, houses, regressor

pytestmark = pytest.mark.filterwarnings("ignore:fit ignores")


@pytest.mark.parametrize("kind", [SBRegressor, SBClassifier])
def test_every_run_of_a_fit_is_fused_and_takes_blocks_of_steps(kind, monkeypatch):
    routes, blocks, fit, train = set(), [], _cross_fitting.fit, cpu.NetworkLoss.train

    def noting_route(*args, **options):
        routes.add(fit(*args, **options).route)

    def noting_block(kernel, steps, *args):
        blocks.append(len(steps.sizes))
        return train(kernel, steps, *args)

    monkeypatch.setattr(_cross_fitting, "fit", noting_route)
    monkeypatch.setattr(cpu.NetworkLoss, "train", noting_block)
    x, price = houses(400)
    y = price if kind is SBRegressor else band(price)
    kind(**{**QUICK, "steps": 200}).fit(x, y, np.linspace(1, 2, 400))
    assert routes == {"fused"}
    assert np.mean(blocks) > 2


def test_a_prediction_prepares_each_ensemble_once(monkeypatch):
    model, prepared, prepare = regressor(), [], cpu.NetworkPredictor

    def counted(network, masks):
        prepared.append(network)
        return prepare(network, masks)

    monkeypatch.setattr(cpu, "NetworkPredictor", counted)
    model = pickle.loads(pickle.dumps(model))
    for _ in range(2):
        model.predict_interval(houses(10_000)[0])
    assert len(prepared) == sum(isinstance(m, FittedEnsemble) for m in model._predictor.modules())
