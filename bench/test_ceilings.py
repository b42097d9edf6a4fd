"""What the machine can do: its FMA peak, its memory's bandwidth, and the rate of torch.mm."""

import os
import subprocess
import timeit
from pathlib import Path

import torch

HERE = Path(__file__).parent


def test_ceilings(race, threads, tmp_path):
    flags = ["-O2", "-std=c++17", "-march=native", "-DFASTSB_ISA=native", f"-I{HERE.parent}/csrc"]
    flags += ["-mno-avx512f"] * (os.environ.get("FASTSB_ISA") == "avx2")
    compiler, program = os.environ.get("CXX", "c++"), tmp_path / "peak"
    subprocess.run([compiler, *flags, HERE / "peak.cpp", "-o", program], check=True)
    copies = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(threads)]
    peak = sum(float(copy.communicate()[0]) for copy in copies)

    source, target = torch.ones(2, 1 << 26)  # far larger than the caches
    bandwidth = 2e-9 * source.nbytes / min(timeit.repeat(lambda: target.copy_(source), number=1))

    # The product of one layer of the wide workload; it takes the slot that pytest-benchmark times.
    h, weight = torch.randn(1280, 512), torch.randn(512, 512)
    assert torch.allclose((h @ weight.T).double(), h.double() @ weight.T.double(), atol=1e-3)
    contenders = {"fastsb": lambda _: h @ weight.T}
    flops = 2.0 * h.numel() * 512
    race("torch.mm", contenders, [range(3)] * 21, flops=flops, peak=peak, bandwidth=bandwidth)
