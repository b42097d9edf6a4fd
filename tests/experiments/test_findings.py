"""The verdicts follow the numbers: on made-up results, and on the committed ones."""

import numpy as np
import pytest

from bench import reproduction
from fastsb.experiments import reproduce
from fastsb.experiments.findings import (
    Outcome,
    _growth,
    _uci_scores,
    images,
    in_every_setting,
    not_run,
    uci,
)
from fastsb.experiments.findings._published import PUBLISHED
from fastsb.experiments.findings._statistics import (
    all_hold,
    change_in,
    clearly_above,
    exceeds,
    more_likely,
    no_worse,
)
from fastsb.experiments.runner import Store
from fastsb.experiments.studies import synthetic_protocol
from fastsb.experiments.studies.fitting import TrainingSet, train
from fastsb.models import METHODS


def runs(**columns):
    return dict(
        enumerate(
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        )
    )


def test_a_difference_is_paired_and_must_beat_its_noise():
    low = runs(x=[0, 10, 20])
    assert clearly_above(runs(x=[1, 11.1, 20.9]), low, "x")
    assert not clearly_above(runs(x=[1, 15, 20.1]), low, "x")
    assert not clearly_above(runs(x=[100]), low, "x")


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([11, 11.01], True),
        ([12, 20], None),
        ([20], None),
        ([10, 10.1], False),
        ([4, 4.5], False),
        ([10, 10.5], None),
        ([2, 8], None),
        ([5, 15], None),  # the same mean, of seeds that could hide any gap
    ],
)
def test_noise_refutes_no_claim_of_an_excess(values, verdict):
    assert exceeds(runs(x=values), runs(x=[10, 10]), "x") is verdict


@pytest.mark.parametrize("sign", [1, -1], ids=["error", "log-likelihood"])
@pytest.mark.parametrize(
    ("values", "verdict"),
    [([10.1, 10.2, 10.3], True), ([4, 5, 6], True), ([5, 9, 13], None), ([12, 12, 12.1], False)],
)
def test_noise_does_not_pass_for_a_match(values, verdict, sign):
    assert no_worse(runs(x=sign * np.array(values)), runs(x=[sign * 10] * 3), "x") is verdict


def test_noise_does_not_pass_for_no_difference():
    default = runs(rmse=[1, 1, 1])
    cases = [1.05, 1.04, 1.06], [1.5, 1.4, 1.6], [0.5, 1, 3], [0.5, 1, 1.5], [1.05, 1, 1.1]
    verdicts = [change_in(runs(rmse=case), default, "rmse")[1] for case in cases]
    assert verdicts == [True, False, None, None, None]
    assert [all_hold(p)[0] for p in ([True], [True, None], [None, False])] == [True, None, False]


@pytest.mark.parametrize(
    ("methods", "theirs", "holds"),
    [(METHODS, 2, True), (METHODS[:3], 2, None), (METHODS[:3], 0.5, False)],
)
def test_some_baselines_refute_a_claim_about_all_but_do_not_confirm_it(methods, theirs, holds):
    group = dict.fromkeys(methods, runs(error=[theirs] * 3)) | {"adaptive": runs(error=[1] * 3)}
    assert images._against_baselines(group, {"error": "error"}).holds is holds


def test_growth_needs_more_layers_and_more_units():
    small = runs(depth=[1, 1, 1], live_units=[10, 11, 12])
    assert _growth.grows({"a": small, "b": runs(depth=[3, 4, 3], live_units=[30, 32, 31])}).holds
    noisy = runs(depth=[1, 3, 1], live_units=[30, 32, 31])
    assert _growth.grows({"a": small, "b": noisy}).holds is None
    assert not _growth.grows({"a": small, "b": runs(depth=[1] * 3, live_units=[30, 32, 31])}).holds


def as_published(worse=0.0):
    results = {}
    for (name, method), (likelihood, _) in PUBLISHED["log_likelihood"].items():
        shift = np.array([-1e-4, 1e-4]) + worse * (method == "adaptive")
        rmse, others = PUBLISHED["rmse"][name, method][0] + shift, [1, 1]
        scores = dict.fromkeys(("log_likelihood", _uci_scores.LIKELIHOOD), likelihood - shift)
        if name != "rank":
            results[f"{name}, {method}"] = runs(rmse=rmse, coverage=others, depth=others, **scores)
    return results


def test_the_papers_own_numbers_reproduce_its_claims_and_ranks():
    results = as_published()
    assert [outcome.holds for outcome in uci.read(results).outcomes] == [True] * 5
    ranks = _uci_scores.ranks(_uci_scores.shared_splits(results), _uci_scores.LIKELIHOOD).mean(0)
    theirs = [PUBLISHED["log_likelihood"]["rank", method][0] for method in METHODS]
    assert ranks == pytest.approx(theirs, abs=0.45)  # it ranked figures before they were rounded
    assert [outcome.holds for outcome in uci.read(as_published(5.0)).outcomes] == [False] * 5


def test_methods_are_compared_on_the_splits_that_they_share():
    results = as_published()
    del results["boston, bal"][0]
    sets = _uci_scores.shared_splits(results)
    assert [[*each] for each in sets["boston"].values()] == [[1]] * len(METHODS)
    assert [*sets["yacht"]["adaptive"]] == [0, 1]


def test_the_bic_is_theorem_ones():
    x, y = synthetic_protocol.generate({"rows": 50, "seed": 0})[:2]
    recipe = {"method": "mc_dropout", "model": {"width": 4, "p": 0.0}, "fit": {"epochs": 2}}
    fitted = train(TrainingSet(x, y, "cpu"), recipe, 0)
    fit = fitted.predict(x, 1).log_prob(fitted.train_set.y).sum().item()
    found = synthetic_protocol.evidence(fitted, units=24)
    assert found["bic"] == pytest.approx(fit - 12 * np.log(50 / (2 * np.pi)), rel=1e-5)
    assert found["elbo"] == pytest.approx(fit, rel=1e-5)


@pytest.mark.parametrize(
    ("gains", "holds"), [([0.2, 0.21, 0.19], True), ([0, 0.01, -0.01], False), ([1, -1, 0], None)]
)
def test_noise_refutes_no_claim_of_a_better_likelihood(gains, holds):
    assert more_likely(runs(log_likelihood=gains), runs(log_likelihood=[0, 0, 0])) is holds


def test_there_are_four_verdicts():
    outcomes = [*(Outcome(holds, "") for holds in (True, False, None)), not_run("")]
    expected = ["reproduced", "not reproduced", "inconclusive", "not run"]
    assert [outcome.verdict for outcome in outcomes] == expected


def test_the_committed_results_are_the_cpu_and_long_presets_and_the_docs_show_them():
    jobs = [
        job
        for preset in ("cpu", "long")
        for listed in reproduce.plan(["all"], preset).values()
        for job in listed
    ]
    stored = Store(reproduction.RESULTS).records.keys()
    # No verdict rests on the rows for fastsb's defaults, and a stale one is dropped.
    assert {job.name for job in jobs if not job.defaults} <= stored <= {job.name for job in jobs}
    page, sections = reproduction.PAGE.read_text("utf-8"), reproduction.read()
    assert reproduction.filled(page, sections) == page
    for claim in (claim for part in sections for claim in part.main.claims):
        assert claim.statement in page
        assert bool(claim.outcome.number) is claim.outcome.ran


def test_methods_that_do_not_differ_have_no_order():
    results, noise = as_published(), np.random.default_rng(0)
    for label, splits in results.items():
        score = noise.normal() + 10 * label.endswith("ensemble")
        for run in splits.values():
            run[_uci_scores.LIKELIHOOD] = score
    _, _, leads, _, trails = uci.read(results).outcomes
    assert (leads.holds, trails.holds) == (False, None)


@pytest.mark.parametrize(
    ("each", "joined"),
    [([True, None], True), ([False, False], False), ([False, True], None), ([False, None], None)],
)
def test_a_verdict_that_turns_on_a_setting_is_open_and_names_it(each, joined):
    outcome = in_every_setting([Outcome(holds, "", "1") for holds in each], "the prior")
    assert outcome.holds is joined
    assert ("turns on the prior" in outcome.number) is (joined is None)
