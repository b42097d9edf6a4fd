"""The hyperparameter search of supplement C.2, on Optuna."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastsb import _checks
from fastsb._types import Json, JsonObject

if TYPE_CHECKING:
    from optuna import Trial

# Each name maps to "low", "high", "log" and "default", or to "choices" and "default". The values
# are integers if the default is one.
Space = dict[str, JsonObject]
# An objective takes the values and a budget of epochs. It returns the validation loss, which is
# None after a divergence, and the best epoch.
Objective = Callable[[JsonObject, int], tuple[float | None, int]]

_ETA = 3


def between(low: float, high: float, default: float, log: bool = True) -> JsonObject:
    return {"low": low, "high": high, "default": default, "log": log}


def budgets(least: int, most: int) -> list[int]:
    """Return the budgets of epochs up to `most`, each a third of the next."""
    count = 1 + int(math.log(most / least, _ETA) + 1e-9)
    return [most // _ETA**i for i in reversed(range(count))]


def _suggest(trial: "Trial", name: str, span: JsonObject) -> Json:
    if "choices" in span:
        return trial.suggest_categorical(name, span["choices"])
    suggest = trial.suggest_int if isinstance(span["default"], int) else trial.suggest_float
    return suggest(name, span["low"], span["high"], log=span["log"])


def search(
    objective: Objective, space: Space, rungs: list[int], trials: int, pruner: str, seed: int
) -> JsonObject:
    """Return the best values and epoch at any budget. The first trial has the defaults.

    As in BOHB, a trial that survives a budget trains afresh at the next. The search is a function
    of its seed and its scores, so an objective that remembers its scores makes it resumable.
    """
    optuna = _checks.installed("optuna", "studies", "the UCI study")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if pruner == "hyperband":
        judge = optuna.pruners.HyperbandPruner(rungs[0], rungs[-1], _ETA)
    else:  # This is Hyperband's cheapest bracket.
        judge = optuna.pruners.SuccessiveHalvingPruner(rungs[0], _ETA)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(10, trials // 2))
    study = optuna.create_study(sampler=sampler, pruner=judge, study_name=f"seed {seed}")
    study.enqueue_trial({name: span["default"] for name, span in space.items()})
    scored: list[JsonObject] = []
    spent = 0

    def attempt(trial: "Trial") -> float:
        nonlocal spent
        values = {name: _suggest(trial, name, span) for name, span in space.items()}
        for budget in rungs:
            loss, epochs = objective(values, budget)
            spent += budget
            if loss is None:
                raise optuna.TrialPruned
            scored.append({"loss": loss, "values": values, "epochs": epochs, "trial": trial.number})
            trial.report(loss, budget)
            if budget < rungs[-1] and trial.should_prune():
                raise optuna.TrialPruned
        return scored[-1]["loss"]

    study.optimize(attempt, trials)
    if not scored:
        raise FloatingPointError(f"all {trials} trials diverged; search lower learning rates")
    return min(scored, key=lambda entry: entry["loss"]) | {"epochs_spent": spent}
