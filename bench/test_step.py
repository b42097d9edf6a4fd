"""The cost of a fit against `max_depth`."""

import torch

from fastsb.datasets import load_uci
from fastsb.models import MLP
from fastsb.training import GaussianLikelihood, fit


def test_truncation(race, threads):
    """Default fits of Concrete's first split; "fastsb" is the one at K = 100."""
    x, y = ((v - v.mean(0)) / v.std(0) for v in load_uci("concrete")[:2])

    def default_fit(max_depth):
        def run(seed):
            torch.manual_seed(seed)
            history = fit(MLP(8, max_depth=max_depth), GaussianLikelihood(), x, y, progress=False)
            assert history.loss[-1] < 0

        return run

    race(
        "truncation",
        {"K = 10": default_fit(10), "fastsb": default_fit(100)},
        [[s] for s in range(7)],
    )
