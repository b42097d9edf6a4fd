"""The UCI regressions."""

import math

import numpy as np
from scipy import stats

from fastsb.experiments.findings import _uci_scores
from fastsb.experiments.findings._content import (
    DEFAULTS,
    Findings,
    Outcome,
    Plot,
    Results,
    Runs,
    Table,
    not_run,
    preset_of,
)
from fastsb.experiments.findings._published import NAMES
from fastsb.experiments.findings._statistics import (
    cell,
    clearly_above,
    clearly_positive,
    column,
    in_every_setting,
    spread,
)
from fastsb.experiments.findings._uci_scores import LIKELIHOOD, Sets, as_published, published, ranks
from fastsb.experiments.studies.uci import has_published_epochs
from fastsb.models import METHODS

TITLE = "UCI regression"
ABOUT = (
    "One network of the authors' form against seven baselines, on the standard splits. Every "
    "method gets the same trials and epochs, on the last 15% of each split's training rows, and "
    "is then trained again on all of them. Methods are compared on the splits that they share. "
    "The follow-ups rerun the adaptive method alone, so they rank nothing. Several published "
    "columns appear to be quoted from other networks and budgets: DUN's and dropout's equal the "
    "figures in DUN's repository (Antorán et al. 2020), the ensemble's those of Lakshminarayanan "
    "et al. (2017), and part of Concrete dropout's those of Gal et al. (2017). That would explain "
    "why the baselines lie much closer together here, where all have one block and one budget."
)
CLAIMS = [
    ("E.9", "The method reaches the log-likelihoods of Table 7."),
    ("E.9", "The method reaches the RMSEs of Table 8."),
    ("E.9", "The method has the best mean rank in test log-likelihood (Table 7)."),
    ("E.9", "The method has the best mean rank in test RMSE (Table 8)."),
    ("E.9", "IBP dropout, stochastic depth and BAL rank last in log-likelihood (Table 7)."),
]
_ROUNDING = 0.005  # The published figures have two decimals.
_NOISE_SCALE = "how the noise scale is set"


def departures(preset: str) -> list[str]:
    always = [
        "Optuna's TPE sampler stands in for BOHB's, with Hyperband as its pruner at the paper "
        "preset. The supplement gives no number of trials; that preset takes 100.",
        "An ensemble is tuned as one network, and its members' noise variances are averaged.",
        "Every method that samples predicts with 10 samples, the published number for dropout. The "
        "adaptive method trains with 5 and is truncated at 40 layers; the baselines train with 1.",
        "The baselines' input layer is not masked. IBP dropout starts at Kumaraswamy(8, 1), and "
        "BAL's gates have temperature 0.1; the supplement gives neither.",
        "The first two sticks start at Beta(8, 1) and the rest at the prior, and batch norm's gain "
        "starts at 0.1. The supplement states neither.",
    ]
    if preset == "paper":
        return always
    budget = [
        "Training is shorter: at most 4 to 32% of the published maximum of epochs, by set. On the "
        "four large sets the search is shorter still, and the last fit is 3 to 6 times its length.",
        "A search has 8 trials, and the baselines run on the first five splits.",
    ]
    if preset == "long":
        budget = [
            "The last fit may have the published maximum of epochs on the five small sets. On the "
            "others it may have 16,000 steps, which is 38 to 55% of that maximum, and 10% on "
            "Protein. A trial has at most a third of this length, and a fifth on the large sets. "
            "Where the longest trial wins, the validation rows choose between the two lengths.",
            "A search has 16 trials, and the baselines run on the first three splits.",
        ]
    return [
        *budget,
        "Trials run under successive halving, which chooses the epochs from its two to four "
        "budgets in place of early stopping.",
        "AdamW with cosine decay replaces SGD, as in the authors' code, so momentum is not tuned. "
        "The learning rate runs from 0.001 to 0.1, and weight decay from 0.001 to 1.",
        "A baseline's depth runs from 1 to 20 on a log scale, not from 1 to 40.",
        *always,
    ]


def _place(sets: Sets, key: str) -> int:
    mean = ranks(sets, key).mean(0)
    return 1 + int((mean < mean[0]).sum())


def _single_networks_differ(sets: Sets, key: str) -> float:
    """Return the p-value of Friedman's test over the sets, for all methods but the ensemble."""
    single = np.delete(ranks(sets, key), METHODS.index("ensemble"), axis=1)
    return float(stats.friedmanchisquare(*single.T).pvalue) if np.ptp(single) else 1.0


def _leads(sets: Sets, key: str) -> Outcome:
    """Judge whether the method has the best mean rank.

    The ranks are paired by set, against the baseline with the best mean rank.
    """
    ranks_by_set = ranks(sets, key)
    mean = ranks_by_set.mean(0)
    rival = 1 + int(mean[1:].argmin())
    pairs = [(runs["adaptive"], runs[METHODS[rival]]) for runs in sets.values()]
    above = sum(clearly_above(ours, theirs, key) for ours, theirs in pairs)
    below = sum(clearly_above(theirs, ours, key) for ours, theirs in pairs)
    wins, losses = (below, above) if key == "rmse" else (above, below)
    lead, p_value = ranks_by_set[:, rival] - ranks_by_set[:, 0], _single_networks_differ(sets, key)
    holds = True if clearly_positive(lead) else False if clearly_positive(-lead) else None
    return Outcome(
        holds,
        f"Its rank over the sets is {spread(ranks_by_set[:, 0], 2)}, in place {_place(sets, key)} "
        f"of {len(METHODS)} (published: {as_published(key, 'rank', 'adaptive')}). The best "
        f"baseline, {NAMES[METHODS[rival]]}, has {spread(ranks_by_set[:, rival], 2)}; "
        f"against it the method is clearly better on {wins} sets and clearly worse on "
        f"{losses}. Friedman's test of the single networks gives p = {p_value:.2f}.",
        f"mean rank {mean[0]:.1f}, against {mean[rival]:.1f} for {NAMES[METHODS[rival]]}; "
        f"Friedman p = {p_value:.2f} among the single networks",
    )


def _leads_in_likelihood(sets: Sets) -> Outcome:
    scored = filter(None, (sets, _uci_scores.with_fitted_noise(sets)))
    return in_every_setting([_leads(variant, LIKELIHOOD) for variant in scored], _NOISE_SCALE)


def _reaches(ours: dict[str, Runs], key: str) -> Outcome:
    short, is_refuted = [], False
    for name, runs in ours.items():
        if (theirs := published(key, name, "adaptive")) is None:
            return not_run(f"The paper has no figure for {name}.")
        values = column(runs, key)
        error = math.sqrt((values.var(ddof=1) + theirs[1] ** 2) / len(values))
        if (values.mean() - theirs[0]) * (1 if key == "rmse" else -1) > 2 * error + _ROUNDING:
            short.append(f"{name.capitalize()} ({values.mean():.2f} against {theirs[0]:.2f})")
            is_refuted |= has_published_epochs(preset_of(runs), name)
    return Outcome(
        not short,
        f"Better, or within two standard errors, on {len(ours) - len(short)} of {len(ours)} sets."
        + f" Short on {', '.join(short)}." * bool(short),
        f"on {len(ours) - len(short)} of {len(ours)} sets",
    ).unless_caused_by(None if is_refuted else "our shorter training")


def _reaches_likelihood(ours: dict[str, Runs]) -> Outcome:
    """Judge whether the method reaches the published log-likelihoods.

    The supplement does not say whether the noise scale is learned or fitted afterwards.
    """
    outcome = _reaches(ours, LIKELIHOOD)
    fitted = _uci_scores.with_fitted_noise({"adaptive": ours}).get("adaptive")
    if not (outcome.ran and fitted):
        return outcome
    other = _reaches(fitted, LIKELIHOOD)
    both = outcome._replace(
        evidence=f"{outcome.evidence} With fitted noise scales: {other.evidence}",
        number=f"{outcome.number}, or {other.number.partition(';')[0]} with fitted noise",
    )
    return in_every_setting([both, other], _NOISE_SCALE)


def _trails(sets: Sets) -> Outcome:
    """Judge whether the baselines that the paper ranks last do so here.

    The order of the single networks means something only if they differ at all.
    """
    mean, p_value = ranks(sets, LIKELIHOOD).mean(0), _single_networks_differ(sets, LIKELIHOOD)
    last = {METHODS[i]: mean[i] for i in np.argsort(mean, kind="stable")[-3:]}
    return Outcome(
        last.keys() == {"ibp_dropout", "stochastic_depth", "bal"} if p_value < 0.05 else None,
        f"The last three are {', '.join(f'{NAMES[m]} ({rank:.2f})' for m, rank in last.items())}.",
        f"Friedman p = {p_value:.2f} among the single networks",
    )


def _scores(name: str, runs: Runs) -> list[str]:
    return [
        *(cell(runs, LIKELIHOOD, 2), as_published(LIKELIHOOD, name, "adaptive")),
        *(cell(runs, "log_likelihood", 2), cell(runs, "rmse")),
        *(as_published("rmse", name, "adaptive"), cell(runs, "coverage", 2)),
        cell(runs, "depth", 1),
    ]


def _all_splits(ours: dict[str, Runs]) -> Table:
    rows = [[f"{n.capitalize()} ({len(runs)})", *_scores(n, runs)] for n, runs in ours.items()]
    header = ["Set (splits)", "Log-likelihood", "Published", "Of the mixture", "RMSE", "Published"]
    caption = "The adaptive method on all its splits. Depths count the input layer if it is masked."
    return Table(caption, [*header, "90% coverage", "Depth"], rows)


def read(results: Results) -> Findings:
    suffix = ", adaptive"
    ours = {label.removesuffix(suffix): runs for label, runs in results.items() if suffix in label}
    reached = [_reaches_likelihood(ours), _reaches(ours, "rmse")]
    tables = {"uci-adaptive": _all_splits(ours)}
    if not (sets := _uci_scores.shared_splits(results)):
        alone = not_run("No split has every method.")
        return Findings([*reached, alone, alone, alone], tables, {})
    tables |= _uci_scores.comparisons(sets)
    ranked = [_leads_in_likelihood(sets), _leads(sets, "rmse"), _trails(sets)]
    caption = "A dot for each shared split, beside the published mean over all splits."
    return Findings([*reached, *ranked], tables, {"uci": Plot(caption, _uci_scores.figure(sets))})


def add_defaults(tables: dict[str, Table], results: Results, defaults: Results) -> None:
    for name, runs in defaults.items():
        label = f"{name.capitalize()} ({len(runs)}), {DEFAULTS}"
        tables["uci-adaptive"].add(label, *_scores(name, runs))
    _uci_scores.add_defaults(tables, _uci_scores.shared_splits(results), defaults)
