import pytest

from tests.pytorch.nets import KINDS, make


@pytest.fixture(params=KINDS)
def case(request):
    """A model with a stack in the middle of an nn.Sequential, and a batch for it."""
    return make(request.param)
