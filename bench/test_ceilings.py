"""What the machine can do: its FMA peak, and the rate of torch.mm."""

import os
import subprocess
from pathlib import Path

import torch

HERE = Path(__file__).parent


def test_ceilings(race, threads, tmp_path):
    flags = "-O2", "-std=c++17", "-march=native", "-DFASTSB_ISA=native", f"-I{HERE.parent}/csrc"
    compiler, program = os.environ.get("CXX", "c++"), tmp_path / "peak"
    subprocess.run([compiler, *flags, HERE / "peak.cpp", "-o", program], check=True)
    copies = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(threads)]
    peak = sum(float(copy.communicate()[0]) for copy in copies)

    # The product of one layer of the wide workload; it takes the slot that pytest-benchmark times.
    h, weight = torch.randn(1280, 512), torch.randn(512, 512)
    assert torch.allclose((h @ weight.T).double(), h.double() @ weight.T.double(), atol=1e-3)
    contenders = {"fastsb": lambda _: h @ weight.T}
    race("torch.mm", contenders, [range(3)] * 21, flops=2.0 * h.numel() * 512, peak=peak)
