import pytest
import torch

import fastsb.functional as SF
from tests.helpers import evaluate, stack_inputs
from tests.triton_backend import HAS_GPU, needs_triton, on_triton


def results():
    torch.manual_seed(0)
    with on_triton():
        return [
            *evaluate(SF.masked_residual_stack, stack_inputs(2, 1, 5, 3)),
            *evaluate(SF.masked_residual_stack, stack_inputs(1, 1, 140, 3, per_row=True)),
            *evaluate(lambda logits: SF.gumbel_softmax(logits, 0.5), [torch.randn(5, 3)]),
        ]


@needs_triton
@pytest.mark.skipif(HAS_GPU, reason="the kernels run on the GPU")
def test_the_shortcuts_change_no_bit(monkeypatch):
    results()  # from here on every shortcut is known
    quick = results()
    monkeypatch.setattr("tests.quick_interpreter.make_quick", lambda _: None)
    torch.testing.assert_close(quick, results(), rtol=0, atol=0)
