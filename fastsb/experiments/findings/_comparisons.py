"""Studies with a table for each data set or network, and the rules for setting methods against
each other within one. Their jobs are labelled "group, setting"."""

from collections.abc import Callable, Iterable

from fastsb.experiments.findings._content import Outcome, Results, Runs
from fastsb.experiments.findings._statistics import NO_RESULTS, ONE_SEED, all_hold, column, no_worse
from fastsb.experiments.studies.fitting import LONGER

Group = dict[str, Runs]  # The keys are settings.
Groups = dict[str, Group]  # The keys are data sets or networks.

TITLES = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST", "svhn": "SVHN", "cifar10": "CIFAR-10"}
_ERROR_GAIN, _SIZE_GAIN = 0.005, 1 / 3


def grouped(results: Results) -> dict[str, Group]:
    groups: dict[str, Group] = {}
    for label, runs in results.items():
        name, _, setting = label.partition(", ")
        groups.setdefault(name, {})[setting] = runs
    return groups


def derived(group: Group, key: str, value: Callable[[dict], float]) -> Group:
    """Return a copy in which each run also has `key`."""
    return {
        setting: {seed: run | {key: value(run)} for seed, run in runs.items()}
        for setting, runs in group.items()
    }


def doubling(group: Group, probe: str) -> tuple[bool, str]:
    """Return whether the group is undertrained, and a note.

    It is judged by what twice the epochs do for the method `probe`.
    """
    if LONGER not in group:
        return False, ""
    seed, longer = next(iter(group[LONGER].items()), (0, None))
    if longer is None or (usual := group[probe].get(seed)) is None:
        return True, "The two runs that test for undertraining have not both finished."
    before, after = (run["validation"]["error"] for run in (usual, longer))
    under = before - after > _ERROR_GAIN
    text = f"Twice the epochs take one run's validation error from {before:.2%} to {after:.2%}"
    if "kept" in longer:
        under |= longer["kept"] < (1 - _SIZE_GAIN) * usual["kept"]
        text += f", and its r_W from {usual['kept']:.1%} to {longer['kept']:.1%}"
    return under, text + (": undertrained, and not ranked." if under else ".")


def check_training(results: Results, probe: str) -> tuple[Groups, Groups, dict[str, str]]:
    """Return the groups without their longer runs, those that are trained enough, and a note on
    each.
    """
    groups, trained, notes = grouped(results), Groups(), {}
    for name, group in groups.items():
        undertrained, notes[name] = doubling(group, probe)
        groups[name] = group = {s: runs for s, runs in group.items() if runs and s != LONGER}
        trained |= {} if undertrained else {name: group}
    return groups, trained, notes


def unranked(name: str, notes: dict[str, str]) -> Outcome:
    """Return the outcome for a group that is undertrained or has no results."""
    return Outcome(None, notes[name], "undertrained") if name in notes else NO_RESULTS


def matches(ours: Runs, rivals: Group, scores: dict[str, str]) -> Outcome:
    """Judge whether `ours` is no worse than any rival in any score.

    `scores` maps each key to its name.
    """
    if len(ours) < 2:
        return ONE_SEED
    cases: list[bool | None] = []
    lines, behind = [], list[str]()
    for key, name in scores.items():
        by_rival = {rival: no_worse(ours, runs, key) for rival, runs in rivals.items()}
        means = sorted(abs(column(runs, key).mean()) for runs in rivals.values())
        place = 1 + sum(mean < abs(column(ours, key).mean()) for mean in means)
        ahead = [rival for rival, fine in by_rival.items() if fine is False]
        unclear = [rival for rival, fine in by_rival.items() if fine is None]
        lines.append(
            f"In {name} it is in place {place} of {len(rivals) + 1}"
            + f"; clearly behind {', '.join(ahead)}" * bool(ahead)
            + f"; too noisy to tell against {', '.join(unclear)}" * bool(unclear)
            + "."
        )
        cases += by_rival.values()
        behind += ahead
    number = f"clearly behind {', '.join(dict.fromkeys(behind)) or 'none'}"
    return Outcome(all_hold(cases)[0], " ".join(lines), number)


def together(outcomes: Iterable[tuple[str, Outcome]]) -> Outcome:
    """Join the verdicts of several named groups into one."""
    if not (outcomes := [*outcomes]):
        return NO_RESULTS
    evidence = " ".join(
        f"{TITLES.get(name, name)}: {outcome.evidence}" for name, outcome in outcomes
    )
    number = "; ".join(f"{TITLES.get(name, name)}: {outcome.number}" for name, outcome in outcomes)
    return Outcome(all_hold([outcome.holds for _, outcome in outcomes])[0], evidence, number)
