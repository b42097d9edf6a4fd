"""What a loader returns."""

from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """Arrays in their original units, with rows on the first axis."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
