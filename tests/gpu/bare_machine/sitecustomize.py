"""With this folder on PYTHONPATH, every Python process is as on a bare GPU machine.

It can import only the packages that `python -m bench.gpu` may rely on and those that they require,
and fastsb's C++ extension is not built.
"""

import re
import sys
from importlib import metadata

PACKAGES = (
    "torch triton numpy scipy scikit-learn pandas pyarrow narwhals joblib safetensors matplotlib "
    "tqdm tabulate pytest"
)


def _normalised(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def _with_requirements(names):
    allowed = set()
    while names:
        if (name := _normalised(names.pop())) not in allowed:
            allowed.add(name)
            try:
                requirements = metadata.requires(name) or []
            except metadata.PackageNotFoundError:  # It is for another platform.
                continue
            names += [re.match(r"[\w.-]+", line)[0] for line in requirements if "extra" not in line]
    return allowed


def hidden_modules():
    allowed = _with_requirements(PACKAGES.split()) | {"fastsb"}
    return [
        module
        for module, distributions in metadata.packages_distributions().items()
        if allowed.isdisjoint(map(_normalised, distributions))
        and module not in {"tests", "bench", *sys.stdlib_module_names, *sys.modules}
    ]


sys.modules.update(dict.fromkeys(["fastsb._C", *hidden_modules()]))
