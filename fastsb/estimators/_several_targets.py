"""An estimator of several targets holds one estimator for each, in `estimators_`."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
import pandas as pd

from fastsb._types import Option

Method = TypeVar("Method", bound=Callable[..., Option])


def stacked(results: list[Option], names: list[str]) -> Option:
    """Join the results of the targets' estimators along axis 1."""
    if isinstance(results[0], tuple):
        return tuple(
            stacked([*same_position], names) for same_position in zip(*results, strict=True)
        )
    if isinstance(results[0], pd.DataFrame):
        frames = (frame.add_prefix(f"{name}_") for frame, name in zip(results, names, strict=True))
        return pd.concat(frames, axis=1)
    # Numbers must not be converted to text.
    mixed = len({result.dtype.kind for result in results}) > 1
    return np.stack([result.astype(object) if mixed else result for result in results], 1)


def listed(results: list[Option], names: list[str]) -> list[Option]:
    return results


def for_each_target(
    join: Callable[[list[Option], list[str]], Option],
) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: Option, *args: Option, **kwargs: Option) -> Option:
            if not (singles := getattr(self, "estimators_", None)):
                return method(self, *args, **kwargs)
            names = [estimator.target_.name for estimator in singles]
            return join([method(estimator, *args, **kwargs) for estimator in singles], names)

        return cast(Method, call)

    return decorate
