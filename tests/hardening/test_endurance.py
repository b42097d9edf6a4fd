import pytest

from tests.helpers import python


@pytest.mark.full
def test_a_few_kills_and_a_short_run():
    """`make stress` runs the full size."""
    lines = python("-m", "tests.hardening.endurance", 10, 300).stdout.splitlines()
    assert lines[0].endswith("every file opened")
    assert len(lines) == 4
