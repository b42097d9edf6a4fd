"""Hypothesis, for the kernels' tests. Where it is not installed, the tests that use it are skipped.

`python -m bench.gpu parity` runs those tests on machines on which nothing can be installed.
"""

from unittest import mock

import pytest

__all__ = ["HealthCheck", "given", "is_hypothesis_test", "settings", "st"]

try:
    from hypothesis import HealthCheck, given, is_hypothesis_test, settings
    from hypothesis import strategies as st
except ModuleNotFoundError:
    HealthCheck, st = mock.MagicMock(), mock.MagicMock()
    settings = mock.Mock(return_value=lambda test: test)

    def given(**_strategies):
        return pytest.mark.skip(reason="hypothesis is not installed")

    def is_hypothesis_test(_test):
        return False
