#!/usr/bin/env bash
# Installs the last commit into a new environment as an sdist, a wheel and a git URL, and runs the
# demo from each outside the checkout; then runs that wheel, and the tests of what leans most on
# other packages, with the lowest versions that pyproject.toml allows.
set -euo pipefail
repository=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export FASTSB_BACKEND=cpu # an error, not a fallback, if the kernels are missing

demo() {
    venv/bin/pip uninstall --quiet --yes fastsb
    venv/bin/pip install --quiet "$1"
    mkdir "$2"
    (cd "$2" && ../venv/bin/fastsb info && ../venv/bin/fastsb demo && test -s ./*.png)
    echo "passed: $2"
}

"${PYTHON:-python3}" -m venv venv
venv/bin/pip install --quiet build "${TORCH:-torch}"
git clone --quiet "$repository" source
venv/bin/python -m build --outdir dist source >/dev/null
demo dist/*.tar.gz sdist
demo "git+file://$repository" git
demo dist/*.whl wheel

venv/bin/python - >lowest.txt <<'END'
import pathlib, tomllib
project = tomllib.loads(pathlib.Path("source/pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["onnx"], *extras["studies"]):
    print(requirement.replace(">=", "=="))
END
venv/bin/pip install --quiet --requirement lowest.txt \
    pytest pytest-xdist hypothesis psutil polars transformers
demo dist/*.whl lowest-versions
rm -r source/fastsb # so that the tests import the wheel
cd source
OMP_NUM_THREADS=1 ../venv/bin/pytest -q -n logical --maxprocesses 8 -m 'not full and not triton' \
    tests/{tabular,estimators,cli,compression,structure,io,compatibility,training,nn,datasets}
echo "passed: the tests with the lowest versions"
