import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from fastsb.estimators import PredictiveDistribution
from fastsb.estimators._shapes import SkewedStudentT

MEAN, MODEL, NOISE = np.array([1.0, -20]), np.array([0.3, 3]), np.array([0.4, 4])


def make(df=6.0, skew=1.5):
    return PredictiveDistribution(MEAN, MODEL, NOISE, SkewedStudentT(df, skew))


def test_without_skew_it_is_students_t():
    ours, theirs = make(skew=1.0), stats.t(6, MEAN, np.array([0.5, 5]) * np.sqrt(4 / 6))
    y = np.linspace(-60, 60, 13)[:, None]
    for method in ("logpdf", "cdf", "sf"):
        assert_allclose(getattr(ours, method)(y), getattr(theirs, method)(y))


@pytest.mark.parametrize("skew", [0.5, 1.5])
def test_the_density_has_the_stated_moments_and_quantiles(skew):
    d, q = make(skew=skew), np.array([0, 1e-9, 0.05, 0.5, 0.8, 1])[:, None]

    def integral(power, end=np.inf):
        return integrate.quad(lambda y: (y - 1) ** power * d.pdf(y)[0], -np.inf, end)[0]

    assert_allclose([integral(k) for k in range(3)], [1, 0, 0.25], atol=1e-6)
    assert integral(0, 1.2) == pytest.approx(d.cdf(1.2)[0], abs=1e-6)
    assert_allclose(d.cdf(d.ppf(q)), q.repeat(2, 1))
    assert stats.kstest(d.cdf(d.sample(5000, random_state=0))[:, 1], "uniform").pvalue > 0.01


def test_arguments_line_up_with_the_rows():
    assert make().logpdf(MEAN[:, None]).shape == (2,)
    with pytest.raises(ValueError, match="one for each of the 2 rows"):
        make().cdf([1, 2, 3])
    with pytest.raises(ValueError, match="q must be a probability"):
        make().ppf(95)
