"""Compiles every kernel for one chip, with no GPU, and prints what each needs as JSON.

python -m tests.gpu.resources 90
"""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget

import fastsb.kernels.triton  # noqa: F401  (defines the kernels)
from fastsb.kernels.triton._launch import KERNELS

# The group is the type of the operands, which follows the shape and the accumulator's type.
_MATRIX_INSTRUCTION = re.compile(r"mma\S*\.m\d+n\d+k\d+\S*?\.f32\.(tf32|f16|bf16)\.")


def resources(kernel, capability):
    binary = kernel.compile(GPUTarget("cuda", capability, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return {
        "registers": int(usage[1]),
        "stack": int(usage[2]),
        "shared": binary.metadata.shared,
        "tensor_cores": sorted({*_MATRIX_INSTRUCTION.findall(binary.asm["ptx"])}),
        "rounds_to_tf32": "cvt.rna.tf32.f32" in binary.asm["ptx"],
    }


if __name__ == "__main__":
    print(json.dumps({kernel.name: resources(kernel, int(sys.argv[1])) for kernel in KERNELS}))
