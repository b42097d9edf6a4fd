"""What a loader returns."""

from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """`x_train`, `y_train`, `x_test` and `y_test`, in their original units, with rows first."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
