"""The kernels' teams of threads, on workers borrowed from torch and on the kernels' own."""

import ctypes.util
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import fastsb
import fastsb.functional as SF
from fastsb.functional import mask_residual
from fastsb.kernels.cpu import native, openmp_address, using_threads
from tests.helpers import ROOT, evaluate, python, stack_inputs

WORKERS = ["borrowed", "own"]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loader or limits")

# The start of a script that runs a kernel with barriers, on the workers that its argument names.
PRELUDE = """
import os, signal, sys, threading, psutil, torch
import fastsb.functional as SF
from fastsb.kernels.cpu import native, using_threads
from tests.helpers import stack_inputs

if sys.argv[1] == "own":
    native.borrow_workers(lambda name: 0)
torch.set_num_threads(1)
inputs = stack_inputs(batch=256, width=200)
expected = SF.masked_residual_stack(*inputs)

def is_right(threads):
    with using_threads(threads):
        out = SF.masked_residual_stack(*inputs)
    return (out.numpy() == expected.numpy()).all()

def new_threads(call):
    before = psutil.Process().num_threads()
    assert call()
    return psutil.Process().num_threads() - before
"""


@pytest.fixture(params=WORKERS)
def workers(request):
    if request.param == "own":
        native.borrow_workers(lambda name: 0)
    yield request.param
    native.borrow_workers(openmp_address)


def in_new_thread(function, *arguments):
    """A new thread has not seen busy cores yet, so it gets every worker that it asks for."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def stack_results(inputs, threads):
    with using_threads(threads):
        return evaluate(SF.masked_residual_stack, inputs)


def test_the_kernels_borrow_the_workers_of_torchs_openmp():
    assert native.workers_are_borrowed() == torch.backends.openmp.is_available()


def test_info_says_whose_workers_run_the_kernels(workers):
    torch.set_num_threads(2)
    whose = "shared with torch" if native.workers_are_borrowed() else "apart from torch's"
    assert fastsb.backend_info()["threads"] == f"2 (torch.get_num_threads()), {whose}"
    assert workers == "borrowed" or not native.workers_are_borrowed()


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_the_size_of_a_team_changes_no_bit(workers, threads):
    inputs = stack_inputs(batch=256, width=200)
    together = in_new_thread(stack_results, inputs, threads)
    assert all(map(torch.equal, together, stack_results(inputs, 1)))


def test_workers_treat_denormals_as_their_caller_does(workers):
    tiny = torch.full((512, 512), 1e-39)
    masks, zeros = torch.ones(512), torch.zeros(512, 512)

    def flushed_in_turn():
        shares = []
        for flush in (False, True, False):
            if not torch.set_flush_denormal(flush):
                pytest.skip("this processor cannot flush denormals")
            with using_threads(2):
                out = mask_residual(tiny, masks, zeros, 1, None)
            shares.append((out.view(torch.int32).numpy() == 0).mean())
        return shares

    assert in_new_thread(flushed_in_turn) == [0, 1, 0]


def test_several_callers_have_teams_at_once(workers):
    cases = [stack_inputs(batch=200 + i, width=100) for i in range(3)]

    def run(inputs, threads=2):
        with using_threads(threads):
            return SF.masked_residual_stack(*inputs)

    with ThreadPoolExecutor(3) as pool:
        for inputs, out in zip(cases * 3, pool.map(run, cases * 3), strict=True):
            assert torch.equal(out, run(inputs, 1))


def test_callers_that_come_and_go_leave_no_threads_behind(workers):
    inputs = stack_inputs(batch=256, width=200)
    before = psutil.Process().num_threads()
    for _ in range(12):
        in_new_thread(stack_results, inputs, 3)
    # The last few teams may still be ending. A leak would leave 24 threads.
    assert psutil.Process().num_threads() - before < 12


@pytest.mark.full
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize("kind", WORKERS)
def test_a_forked_child_runs_teams_though_its_parent_was_inside_a_kernel(kind):
    script = """
stop = threading.Event()
def run_until_stopped():
    while not stop.is_set():
        is_right(2)

assert is_right(2)
(other := threading.Thread(target=run_until_stopped)).start()
statuses = []
for _ in range(4):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        results = [is_right(2)]
        (caller := threading.Thread(target=lambda: results.append(is_right(3)))).start()
        caller.join()
        os._exit(results != [True, True])
    statuses.append(os.waitpid(child, 0)[1])
    statuses.append(int(not is_right(2)))
stop.set()
print(set(statuses))
"""
    assert python("-c", PRELUDE + script, kind).stdout == "{0}\n"


@pytest.mark.full
@needs_linux
def test_a_forked_child_can_fit_after_its_parent_has():
    """The ConvNet runs torch's threaded operations too."""
    script = """
import fastsb
torch.set_num_threads(2)
x, y = torch.randn(64, 1, 28, 28), torch.randint(10, (64,))
def last_loss():
    torch.manual_seed(0)
    likelihood = fastsb.training.CategoricalLikelihood()
    return fastsb.training.fit(fastsb.models.ConvNet(), likelihood, x, y, epochs=2, seed=0).loss[-1]

parents_loss = last_loss()
if (child := os.fork()) == 0:
    signal.alarm(120)
    os._exit(last_loss() != parents_loss)
print(os.waitpid(child, 0)[1], last_loss() == parents_loss)
"""
    assert python("-c", PRELUDE + script, "borrowed").stdout == "0 True\n"


@pytest.mark.full
@pytest.mark.parametrize("kind", WORKERS)
def test_the_interpreter_exits_while_workers_are_idle(kind):
    result = python("-c", PRELUDE + "print(new_threads(lambda: is_right(3)))", kind)
    assert (result.stdout, result.stderr) == ("2\n", "")


@pytest.mark.full
@needs_linux
def test_a_team_makes_do_with_the_threads_that_the_system_grants():
    """The limit on memory leaves no room for a thread's stack."""
    script = """
import resource
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (4 << 20), limits[1]))
print(new_threads(lambda: is_right(3)))
resource.setrlimit(resource.RLIMIT_AS, limits)
print(new_threads(lambda: is_right(3)))
"""
    assert python("-c", PRELUDE + script, "own").stdout.split() == ["0", "2"]


@pytest.mark.full
def test_a_team_makes_do_with_the_threads_that_openmp_grants():
    script = PRELUDE + "print(new_threads(lambda: is_right(4)))"
    assert python("-c", script, "borrowed", OMP_THREAD_LIMIT="2").stdout == "1\n"


@pytest.mark.full
@needs_linux
def test_the_kernels_borrow_from_llvms_runtime_as_on_macos_and_windows():
    if not (runtime := ctypes.util.find_library("omp")):
        pytest.skip("LLVM's OpenMP runtime is not installed")
    script = """
from fastsb.kernels.cpu._threads import openmp_address
assert openmp_address("__kmpc_fork_call") and native.workers_are_borrowed()
print(new_threads(lambda: is_right(3)), flush=True)
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(not is_right(3))
print(os.waitpid(child, 0)[1])
"""
    assert python("-c", PRELUDE + script, "borrowed", LD_PRELOAD=runtime).stdout == "2\n0\n"


@pytest.mark.full
@needs_linux
def test_thread_sanitizer_finds_no_race(tmp_path):
    sources = [ROOT / "tests/kernels/teams.cpp", *ROOT.glob("csrc/threads/*.cpp")]
    flags = ["-std=c++17", "-O1", "-g", "-fsanitize=thread", f"-I{ROOT / 'csrc'}"]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    subprocess.run([*compiler, *flags, *sources, "-o", tmp_path / "teams"], check=True)
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    command = ["setarch", "--addr-no-randomize", tmp_path / "teams"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (result.stdout, result.stderr) == ("The teams work.\n", "")
