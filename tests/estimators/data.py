"""Small tables with known answers, and quick fits that several tests share."""

import functools

import numpy as np
import pandas as pd

from fastsb import SBClassifier, SBRegressor

QUICK = {"steps": 30, "width": 16, "random_state": 0}


def plane(rows, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, 3))
    return x, 2 * x[:, 0] - x[:, 1] + 0.3 * generator.normal(size=rows)


def houses(rows, seed=0):
    """The price has noise of scale 90, and a standard deviation of about 1,100."""
    generator = np.random.default_rng(seed)
    days = pd.to_timedelta(generator.integers(900, size=rows), "D")
    frame = pd.DataFrame(
        {
            "id": [f"{i:03}" for i in range(rows)],
            "area": generator.uniform(30, 200, rows).round(1),
            "city": generator.choice(["Köln", "Zürich", "São Paulo"], rows),
            "sold": pd.Timestamp("2020-01-01") + days,
            "rooms": generator.integers(1, 6, rows).astype(float),
            "garden": generator.random(rows) < 0.5,
        }
    )
    price = 21 * frame.area + 900 * (frame.city == "Zürich") + generator.normal(0, 90, rows)
    frame.loc[5::17, "rooms"] = np.nan
    return frame, price.round(2).rename("price")


def band(price):
    return pd.Series(
        np.array(["low", "mid", "high"])[np.digitize(price, [2200, 3300])], name="band"
    )


@functools.cache
def regressor():
    return SBRegressor(steps=300, width=24, random_state=0).fit(*houses(400))


@functools.cache
def classifier():
    x, price = houses(400)
    return SBClassifier(steps=200, width=24, random_state=0).fit(x, band(price))


def everything(model, x):
    """All that is predicted for each row, side by side."""
    if isinstance(model, SBClassifier):
        return np.column_stack([model.predict_proba(x), *model.predict_uncertainty(x)])
    parts = *model.predict(x, return_std=True), *model.predict_uncertainty(x)
    return np.column_stack([*parts, model.predict_interval(x)])


def covered(model, x, y):
    lower, upper = model.predict_interval(x).T
    return (lower <= y) & (y <= upper)
