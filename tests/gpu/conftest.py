import pytest

from tests.gpu.counting import stand_in_gpu
from tests.triton_backend import DEVICE, TRITON, on_triton


@pytest.fixture(params=[TRITON])
def device(poisoned):
    """The GPU, or the CPU with Triton's interpreter, with the backend chosen."""
    with on_triton(cpu_tensors=False):
        yield DEVICE


@pytest.fixture(params=[TRITON])
def stand_in():
    """A device without values that takes the routes of a GPU, for use with `device_work`."""
    with stand_in_gpu() as device:
        yield device
