import pytest

from tests.triton_backend import DEVICE, TRITON, on_triton


@pytest.fixture(params=[TRITON])
def device(poisoned):
    """The GPU, or the CPU with Triton's interpreter, with the backend chosen."""
    with on_triton(cpu_tensors=False):
        yield DEVICE
