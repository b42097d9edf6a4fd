"""The backends. Private: call them through `fastsb.functional`, which checks the arguments.

`reference` defines each operation in differentiable PyTorch. A fused backend has a function of the
same name and signature, and a `*_backward` beside it for the autograd Functions.
"""
