#!/usr/bin/env bash
# Installs the last commit into a new environment as an sdist, a wheel and a git URL, and runs the
# demo from each outside the checkout; then runs that wheel under the oldest torch that we support.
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
venv/bin/pip install --quiet "${OLDEST_TORCH:-torch==2.11.0}"
demo dist/*.whl oldest-torch
