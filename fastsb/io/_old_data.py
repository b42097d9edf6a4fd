"""What it takes to open model files of formats 1 to 5. Nothing here is used to write one."""

import hashlib

import torch
from torch import nn

import fastsb.nn
from fastsb._container import Header, Tensors, as_json
from fastsb.training import BernoulliLikelihood, CategoricalLikelihood, GaussianLikelihood

_VERSIONS, _ESTIMATOR_VERSIONS = range(1, 6), (2, 3, 5)
# Format 1 predates these constructor arguments, and format 4 omits them at these values.
_OMITTED_ARGUMENTS: dict[type[nn.Module], dict[str, object]] = {
    fastsb.nn.AdaptiveStack: {"max_keep_rate": 1.0},
    fastsb.nn.ResidualLayers: {"activation": "leaky_relu", "layer_norm": False},
    fastsb.nn.AdaptiveDepth: {"adds_residual": False, "min_keep_rate": 0.0},
    fastsb.nn.LWTALinear: {"unit_gates": False},
    GaussianLikelihood: {"outputs": None},
    BernoulliLikelihood: {"temperature": 1.0},
    CategoricalLikelihood: {"temperature": 1.0},
}


def is_old(header: Header) -> bool:
    return header["version"] in _VERSIONS


def checksum(header: Header, tensors: Tensors) -> str:
    """The checksum of these formats omits the version and the tensors' names, dtypes and shapes.

    It is shorter than that of format 6, so a newer file whose version was lowered cannot match it.
    """
    digest = hashlib.sha256(as_json([header["model"], header["packed"]]).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def upgraded(header: Header) -> Header:
    """Return the header with the `kind` that its version implies."""
    kind = "estimator" if header["version"] in _ESTIMATOR_VERSIONS else "network"
    return header | {"kind": kind}


def check_half_precision(
    name: str, expected: torch.dtype, stored: torch.dtype, in_file: set[torch.dtype]
) -> None:
    """Refuse a tensor in one 16-bit format if the model and other stored tensors have the other."""
    if {expected, stored} == {torch.float16, torch.bfloat16} and expected in in_file:
        raise ValueError(f"{name} must have the dtype {expected}, and is stored as {stored}")


def omitted_arguments(kind: type) -> dict[str, object]:
    """Return the values of the constructor arguments that an old file may leave out."""
    groups = (values for base, values in _OMITTED_ARGUMENTS.items() if issubclass(kind, base))
    return {name: value for values in groups for name, value in values.items()}
