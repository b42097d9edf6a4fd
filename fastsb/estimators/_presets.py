"""The runs that an estimator tries. They were chosen to complement one another, from a random
search on the development tables of `bench.tables`."""

from typing import NamedTuple

from fastsb.estimators._embedding import Hyperparameters


class Preset(NamedTuple):
    """The settings of one run.

    `width` multiplies the table's default width, and `epochs`, if given, limits the run's length.
    """

    hyperparameters: Hyperparameters
    depth: int = 1
    width: float = 0.5
    epochs: int | None = None


# Under a time limit, the presets run in this order.
PRESETS = {
    "linear": Preset(
        Hyperparameters(
            linear=True,
            whiten=True,
            channels=2,
            level_strength=0.3,
            level_dropout=0.02,
            lr=0.03,
            weight_decay=0.3,
        ),
        depth=0,
        width=0.25,
        epochs=40,
    ),
    "curves": Preset(
        Hyperparameters(
            piecewise_linear=0.6,
            grids=(3, 8, 24),
            waves=0.3,
            knot_dropout=0.15,
            level_strength=1.5,
            level_dropout=0.0,
            channels=4,
            jitter=0.05,
            soft_clip=2.5,
            relevance=True,
            log_target=True,
            lr=0.03,
            weight_decay=0.3,
        ),
        depth=2,
    ),
    "selected": Preset(
        Hyperparameters(
            linear=True,
            selection="prefix",
            relevance=True,
            channels=2,
            level_strength=0.3,
            lr=0.03,
            weight_decay=0.1,
        ),
        depth=0,
        width=0.25,
    ),
    "lasso": Preset(
        Hyperparameters(
            linear=True,
            selection="lasso",
            relevance=True,
            channels=2,
            level_strength=0.15,
            jitter=0.2,
            lr=0.03,
            weight_decay=2.0,
        ),
        depth=0,
        width=0.25,
    ),
    "selected curves": Preset(
        Hyperparameters(
            selection="prefix",
            relevance=True,
            level_strength=0.3,
            jitter=0.1,
            soft_clip=3.0,
            log_target=True,
            lr=0.03,
            weight_decay=0.7,
        ),
    ),
    "cautious": Preset(
        Hyperparameters(
            piecewise_linear=0.1,
            grids=(8, 32),
            waves=0.3,
            knot_dropout=0.5,
            level_dropout=0.3,
            jitter=0.6,
            soft_clip=3.0,
            log_target=True,
            lr=0.01,
            weight_decay=4.0,
        ),
        width=1.0,
        epochs=12,
    ),
    "ridge": Preset(
        Hyperparameters(
            linear=True,
            channels=2,
            level_strength=0.15,
            jitter=0.6,
            soft_clip=3.0,
            lr=0.02,
            weight_decay=3.0,
        ),
        depth=0,
        width=0.25,
        epochs=8,
    ),
    "smooth": Preset(
        Hyperparameters(whiten=True, level_dropout=0.0, relevance=True, lr=0.03, weight_decay=0.1),
        depth=2,
        width=0.75,
    ),
    "detailed": Preset(
        Hyperparameters(
            piecewise_linear=0.1,
            grids=(16, 255),
            knot_dropout=0.15,
            level_dropout=0.0,
            soft_clip=2.5,
            relevance=True,
            log_target=True,
            lr=0.03,
            weight_decay=0.2,
        )
    ),
    "thresholds": Preset(
        Hyperparameters(
            piecewise_linear=0.2,
            grids=(4, 16),
            waves=0.5,
            knot_dropout=0.05,
            channels=4,
            level_strength=2.0,
            level_dropout=0.02,
            soft_clip=3.0,
            relevance=True,
            log_target=True,
            lr=0.04,
            weight_decay=2.5,
        ),
        depth=2,
    ),
    "jittered": Preset(
        Hyperparameters(
            piecewise_linear=0.05,
            grids=(6,),
            waves=0.3,
            knot_dropout=0.2,
            channels=4,
            level_strength=2.0,
            level_dropout=0.0,
            jitter=0.4,
            soft_clip=3.0,
            relevance=True,
            log_target=True,
            lr=0.03,
            weight_decay=0.7,
        ),
        depth=2,
    ),
    "shrunk": Preset(
        Hyperparameters(
            piecewise_linear=0.2,
            grids=(6,),
            waves=0.6,
            knot_dropout=0.15,
            channels=4,
            level_strength=0.1,
            jitter=0.1,
            soft_clip=2.5,
            log_target=True,
            lr=0.04,
            weight_decay=2.0,
        ),
        epochs=12,
    ),
}
FOR_RESIDUALS, FOR_RARE_EVENTS = "shrunk", ("linear", "thresholds")
NOISE = Hyperparameters(
    piecewise_linear=0.02, knot_dropout=0.3, jitter=0.1, relevance=True, lr=0.01, weight_decay=0.5
)
