"""Wheels built from a source archive, with and without a compiler."""

import shutil
import sys
import zipfile

import pytest

from fastsb.kernels.cpu._compiler_advice import compiler_advice
from tests.helpers import ROOT, python

pytestmark = pytest.mark.long

TRAIN = """
import warnings, fastsb
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    model = fastsb.models.MLP(1, width=8)
    likelihood = fastsb.training.GaussianLikelihood()
    loss = fastsb.training.fit(model, likelihood, *fastsb.datasets.periodic(64), epochs=30).loss
assert loss[-1] < loss[0]
print(fastsb.__file__, [str(w.message) for w in caught], sep="\\n")
"""

# The editable install of the checkout must not lend its extension to the wheel under test.
ISOLATE = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'ditable' not in repr(f)]\n"


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so")
    shutil.copytree(ROOT, folder / "source", ignore=ignored)
    script = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    python("-c", script, cwd=folder / "source", PYTHONPATH="")
    return next(folder.glob("*.tar.gz"))


def install(sdist, folder, **environment):
    """Builds where importing torch fails, and unpacks the wheel into `folder`."""
    (folder / "blocker").mkdir()
    (folder / "blocker/torch.py").write_text("raise ImportError('the build must not need torch')")
    options = "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-index"
    blocked = {"PYTHONPATH": str(folder / "blocker"), **environment}
    python("-m", "pip", "wheel", *options, sdist, cwd=folder, **blocked)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    return folder


def train(folder):
    """Returns the warnings."""
    location, warned = python("-c", ISOLATE + TRAIN, cwd=folder, PYTHONPATH="").stdout.splitlines()
    assert location.startswith(str(folder))
    return warned


@pytest.mark.full
def test_the_wheel_trains_and_its_binary_knows_nothing_of_torch(sdist, tmp_path):
    folder = install(sdist, tmp_path, FASTSB_REQUIRE_KERNELS="1", CXXFLAGS="-O0")  # built sooner
    assert train(folder) == "[]"
    assert (folder / "fastsb/experiments/report.html").is_file()
    assert (folder / "fastsb/py.typed").is_file()
    binary = next(folder.glob("fastsb/_C*")).read_bytes()
    assert not any(name in binary for name in (b"libtorch", b"libc10", b"libcuda"))


@pytest.mark.full
def test_no_compiler_gives_the_reference_and_one_warning(sdist, tmp_path):
    folder = install(sdist, tmp_path, CXX="no-such-compiler", FASTSB_REQUIRE_KERNELS="0")
    warned = train(folder)
    assert warned.count("slow PyTorch reference") == 1
    assert compiler_advice(sys.platform) in warned
    forced = python(
        "-c", ISOLATE + TRAIN, cwd=folder, check=False, PYTHONPATH="", FASTSB_BACKEND="cpu"
    )
    assert "the 'cpu' backend is not available" in forced.stderr


@pytest.mark.full
def test_a_failed_build_says_what_to_install(tmp_path):
    folders = f"--build-temp={tmp_path}", f"--build-lib={tmp_path}"
    environment = {"CXX": "no-such-compiler", "FASTSB_REQUIRE_KERNELS": "1"}
    result = python("setup.py", "build_ext", *folders, check=False, **environment)
    assert result.returncode != 0
    assert compiler_advice(sys.platform) in result.stderr


@pytest.mark.parametrize(
    ("platform", "advised"), [("win32", "MinGW"), ("darwin", "xcode-select"), ("linux", "GCC")]
)
def test_the_advised_compiler_suits_the_platform(platform, advised):
    assert advised in compiler_advice(platform)


def test_import_loads_no_heavy_library():
    heavy = "{'sklearn', 'scipy', 'pandas', 'matplotlib', 'triton', 'safetensors'}"
    assert (
        python("-c", f"import sys, fastsb; print({heavy} & set(sys.modules))").stdout == "set()\n"
    )
