"""Whole-object pickles. New ones name public paths; this file translates those of earlier releases.

A path that is not listed here still holds what it did. tests/compatibility checks them all.
"""

import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# An estimator's parts come back as bare attributes, which `estimators/_old_data.py` reads.
_MODULE, _RECORD = "torch.nn.Module", "types.SimpleNamespace"
_BASELINES = "fastsb.models.baselines."

# This maps each module of the release to the new homes of its names. A final dot means that the
# name is unchanged.
_MOVED: dict[str, dict[str, str]] = {
    "_compress": {"compress": "fastsb."},
    "_tables": {},
    "_tables._columns": {"Column": "fastsb.tabular."},
    "_tables._reading": {"read_table": "fastsb.tabular."},
    "compression._conversion": {},
    "compression._conversion._convert": {"convert": "fastsb."},
    "compression._conversion._cost": {"FlopModel": "fastsb.compression._cost."},
    "compression._conversion._gates": {"Gates": "fastsb.compression._gates."},
    "compression._conversion._groups": {"Group": "fastsb.compression._groups."},
    "compression._conversion._model": {
        "_BlockGate": "fastsb.compression._hooks.BlockGate",
        "_InputGate": "fastsb.compression._hooks.InputGate",
    },
    "compression._plain": dict.fromkeys(
        ("CompressedModel", "Residual", "ResponseNorm", "Scale", "Select", "Spread", "Winners"),
        "fastsb.compression.",
    ),
    "compression._removal": {"Axis": "fastsb.compression._old_data.LayerSide"},
    "compression._report": {
        **dict.fromkeys(("LayerReport", "Report"), "fastsb.compression."),
        "Measures": "fastsb.compression.Measurements",
    },
    "estimators._deployment": dict.fromkeys(("export_onnx", "load", "save"), "fastsb."),
    "estimators._distribution": {"PredictiveDistribution": "fastsb.estimators.", "Shape": _RECORD},
    "estimators._encoder": {"Encoder": _MODULE, "Layout": _RECORD},
    "estimators._ensemble": {"Ensemble": _MODULE},
    "estimators._inputs": {"Inputs": _MODULE, "Recipe": _RECORD},
    "estimators._noise": {"Noise": _RECORD},
    "estimators._predictors": {
        "ClassPredictor": _MODULE,
        "MeanPredictor": _MODULE,
        "Tempering": _RECORD,
    },
    "models._convnet": {"ConvNet": "fastsb.models."},
    "models._dropouts": dict.fromkeys(("ConcreteDropout", "IBPDropout", "MCDropout"), _BASELINES),
    "models._fixed": {"FixedStack": _BASELINES, "Posterior": f"{_BASELINES}MaskPosterior"},
    "models._frames": {
        "ConvFrame": "fastsb.models.ConvResidualNetwork",
        "DenseFrame": "fastsb.models.ResidualNetwork",
    },
    "models._mixtures": {"DUN": _BASELINES, "DeepEnsemble": "fastsb.nn.Ensemble"},
    "models._mlp": {"MLP": "fastsb.models."},
    "models._scaled": {"Scaled": f"{_BASELINES}ScaledLayer"},
    "models._scales": dict.fromkeys(("Bottleneck", "Horseshoe", "NormalJeffreys"), _BASELINES),
    "models._skips": dict.fromkeys(("BAL", "StochasticDepth"), _BASELINES),
    "nn._sticks": {"Sticks": "fastsb.nn.", "kl_loss": "fastsb."},
    "nn._units": {"Units": _MODULE},
    "training._likelihoods": dict.fromkeys(
        ("CategoricalLikelihood", "GaussianLikelihood", "Likelihood"), "fastsb.training."
    ),
    "training._loop": dict.fromkeys(("fit", "predict"), "fastsb.training."),
    "training._mixture": {"GaussianMixture": "fastsb.training."},
}


class _ReleasedPaths:
    """An import finder for the modules of `_MOVED`.

    Python asks it only about modules that it cannot find.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != "fastsb" or inner not in _MOVED:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, path in _MOVED[module.__name__.removeprefix("fastsb.")].items():
            setattr(module, name, pkgutil.resolve_name(path + name * path.endswith(".")))


def find_released_paths() -> None:
    sys.meta_path.append(_ReleasedPaths())


def use_public_paths(package: str) -> None:
    """Make pickles name the classes in the package's `__all__` by the package, so that their files
    can move.
    """
    module = sys.modules[package]
    for value in (getattr(module, name) for name in module.__all__):
        if isinstance(value, type):
            value.__module__ = package
