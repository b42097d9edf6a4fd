"""The interpreter accepts code that the compiler does not, and knows nothing of resources."""

import json

import pytest

from tests.helpers import python
from tests.triton_backend import needs_triton

SHARED_KIB = {80: 163, 89: 99, 90: 227}  # for one program; RTX 30 cards (sm_86) have sm_89's
STACK_BYTES = 64  # for one thread: spills, and the 40 bytes that a float64 cosine reserves
OPERAND_TYPES = {"ieee": [], "tf32": ["tf32"], "fp16": ["f16"], "bf16": ["bf16"]}


@needs_triton
@pytest.mark.parametrize("capability", SHARED_KIB, ids="sm_{}".format)
@pytest.mark.long
@pytest.mark.full
def test_every_kernel_compiles_fits_and_multiplies_in_its_precision(capability):
    from fastsb.kernels.triton._launch import KERNELS

    output = python("-m", "tests.gpu.resources", capability, TRITON_INTERPRET="0").stdout
    needs = json.loads(output.splitlines()[-1])
    assert list(needs) == [kernel.name for kernel in KERNELS]
    assert not {k: v for k, v in needs.items() if v["shared"] > 1024 * SHARED_KIB[capability]}
    assert not {k: v for k, v in needs.items() if v["stack"] > STACK_BYTES}
    for name, compiled in needs.items():
        # A variant is named after its precision. test_precision.py shows which one a call takes.
        expected = [kind for word in name.split() for kind in OPERAND_TYPES.get(word, [])]
        assert compiled["tensor_cores"] == expected, name
        assert compiled["rounds_to_tf32"] == (expected == ["tf32"]), name
