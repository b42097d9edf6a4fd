"""One regression fit in the data's own units, scored on a test set."""

import numpy as np
import torch

from fastsb.datasets import Split
from fastsb.models import MLP
from fastsb.nn._draws import sample
from fastsb.training import GaussianLikelihood, GaussianMixture, fit, predict


class Regression:
    """Standardises, trains on four fifths of the rows, and fits the noise scale on the rest."""

    def __init__(self, data: Split, width: int) -> None:
        self._data, x, y = data, data.x_train, data.y_train
        self._x_centre, self._x_scale = x.mean(0), x.std(0)
        self._y_centre, self._y_scale = y.mean(), y.std()
        inputs, targets, cut = self._inputs(x), (y - y.mean()) / y.std(), len(x) * 4 // 5
        self.model, self.likelihood = MLP(x.shape[1], width=width), GaussianLikelihood()
        fit(self.model, self.likelihood, inputs[:cut], targets[:cut])
        self.likelihood.calibrate(sample(self.model, inputs[cut:], 100), targets[cut:])

    def _inputs(self, x: np.ndarray) -> torch.Tensor:
        return torch.as_tensor((x - self._x_centre) / self._x_scale, dtype=torch.float32)

    def predict(self, x: np.ndarray) -> GaussianMixture:
        scaled = predict(self.model, self.likelihood, self._inputs(x))
        means = scaled.means * self._y_scale + self._y_centre
        return GaussianMixture(means, scaled.scale * self._y_scale)

    def score(self) -> dict[str, float]:
        y, predictive = torch.as_tensor(self._data.y_test), self.predict(self._data.x_test)
        lower, upper = predictive.interval(0.9)
        return {
            "RMSE": float((predictive.mean - y).square().mean().sqrt()),
            "log-likelihood": float(predictive.log_prob(y).mean()),
            "90% coverage": float(((lower <= y) & (y <= upper)).double().mean()),
        }
