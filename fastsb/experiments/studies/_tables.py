"""The tables that the regression studies read."""

import numpy as np
from sklearn.datasets import load_diabetes

from fastsb.datasets import Split, load_uci

# Efron, Hastie, Johnstone and Tibshirani's diabetes data come with scikit-learn: no download.
OFFLINE = "diabetes"


def load_table(name: str, split: int) -> Split:
    if name != OFFLINE:
        return load_uci(name, split)
    x, y = load_diabetes(return_X_y=True)
    train, test = np.split(np.random.default_rng(split).permutation(len(x)), [len(x) * 9 // 10])
    return Split(x[train], y[train], x[test], y[test])
