"""Every public argument that defaults to True or False refuses what only looks true."""

import inspect

import numpy as np
import pytest
import torch

import fastsb
import fastsb.functional as SF
from fastsb import models, nn

H, MASKS, WEIGHT = torch.randn(5, 4), torch.ones(1, 2, 4), torch.randn(2, 4, 4)
POSITIVE = torch.ones(3)
ARGUMENTS = {
    nn.AdaptiveDepthMLP: (4,),
    nn.AdaptiveDepthConv2d: (4,),
    nn.MaskedResidualLinear: (4,),
    nn.MaskedResidualConv2d: (4,),
    nn.LWTALinear: (4, 4),
    nn.LWTAConv2d: (4, 4, 3),
    models.MLP: (4,),
    models.ConvNet: (1,),
    SF.masked_residual_stack: (H, MASKS, WEIGHT),
    SF.masked_residual_conv_stack: (H[..., None, None], MASKS, WEIGHT[..., None, None]),
    SF.compete: (H, 2, 0.5),
    SF.winners: (H, 2),
    SF.concrete_bernoulli: (H, 0.5),
    SF.gumbel_softmax: (H, 0.5),
    SF.sample_structure: (POSITIVE, POSITIVE, 4, 2),
}
FLAGS = [
    pytest.param(function, name, id=f"{function.__name__}-{name}")
    for function in ARGUMENTS
    for name, parameter in inspect.signature(function).parameters.items()
    if isinstance(parameter.default, bool)
]


@pytest.mark.parametrize(("function", "name"), FLAGS)
def test_a_flag_must_be_a_boolean(function, name):
    for wrong in ("layer", "False", 0.5, [False]):
        with pytest.raises(TypeError, match=f"{name} must be True or False"):
            function(*ARGUMENTS[function], **{name: wrong})
    default = inspect.signature(function).parameters[name].default
    for same in (int(default), np.bool_(default)):
        function(*ARGUMENTS[function], **{name: same})


def test_the_flags_of_training_and_of_the_estimators():
    x, model = torch.randn(30, 4), models.MLP(4, width=4)
    with pytest.raises(TypeError, match="progress must be True or False"):
        fastsb.training.fit(
            model, fastsb.training.GaussianLikelihood(), x, x[:, 0], progress=[False]
        )
    with pytest.raises(TypeError, match="progress must be True or False"):
        fastsb.compress(model, (x, x[:, 0]), progress=[False])
    with pytest.raises(TypeError, match="verbose must be True or False"):
        fastsb.SBRegressor(verbose="no").fit(x.numpy(), x[:, 0].numpy())
    with pytest.raises(TypeError, match="return_std must be True or False"):
        fastsb.SBRegressor().predict(x.numpy(), return_std="no")
