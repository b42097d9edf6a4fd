"""The types of the estimators' public arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fastsb.tabular import Table

# A record is one row, with the columns' names as its keys.
Record: TypeAlias = Mapping[str, object]
TableLike: TypeAlias = pd.DataFrame | Table | ArrayLike | Record | Sequence[Record]
# A string names a column of X.
TargetLike: TypeAlias = pd.DataFrame | pd.Series | ArrayLike | str
RandomState: TypeAlias = int | np.random.RandomState | np.random.Generator | None
ClassWeight: TypeAlias = Mapping[Hashable, float] | str
RangeLike: TypeAlias = tuple[float | None, float | None] | str
