"""Shows a default's value in the reference, where the source names a constant."""

import importlib

import griffe


class ConstantDefaults(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        for parameter in func.parameters:
            if isinstance(name := parameter.default, griffe.ExprName) and name.name.isupper():
                parameter.default = repr(vars(importlib.import_module(func.module.path))[name.name])
