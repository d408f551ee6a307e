"""The kernels' surroundings: threads, forks, the edges of memory, other CPUs and the compilation cache."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchrelay as tr
from torchrelay.softmax import kernels, loading
from torchrelay.softmax.kernels import compiler, launcher, threads

# (samples, channels, stride), for each kind of kernel. None is a multiple of the vector's length.
GEOMETRIES = [(3, 19, 1501), (4001, 19, 1), (7, 9001, 1), (3, 2, 15001), (30001, 3, 1), (9001, 9, 1)]

pytestmark = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork or mprotect")


def run_both_ways(x):
    y = kernels.forward(x, *x.shape[1:], False, False)
    return y, kernels.backward(y, x, *x.shape[1:], False)


def expected(x):
    y = x.double().softmax(1)
    return y.float(), (y * (x - (x * y).sum(1, keepdim=True))).float()


def run_script(code, **environment):
    header = "import torch, torchrelay as tr\nx = torch.randn(300, 1000)\nexpected = x.softmax(1).numpy()\n"
    header += "def works(): return bool(abs(tr.spatial_softmax(x).numpy() - expected).max() < 1e-7)\n"
    command = [sys.executable, "-c", header + textwrap.dedent(code)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("pool", [False, True])
def test_results_do_not_depend_on_the_threads(geometry, pool, monkeypatch):
    if pool:
        monkeypatch.setattr(threads, "_openmp_parallel", None)
    x = torch.randn(geometry, generator=torch.Generator().manual_seed(0))
    torch.set_num_threads(1)
    alone = run_both_ways(x)
    torch.testing.assert_close(alone, expected(x))
    for count in (2, 3, 7):
        torch.set_num_threads(count)
        torch.testing.assert_close(run_both_ways(x), alone, rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_no_more_shares_than_torch_has_threads(count, monkeypatch):
    shares = []
    monkeypatch.setattr(threads, "run", lambda function, job, count: shares.append(count))
    torch.set_num_threads(count)
    tr.spatial_softmax(torch.zeros(1000, 1000))
    assert shares == [count]


@pytest.mark.parametrize("pool", [False, True])
def test_concurrent_callers(pool, monkeypatch):
    torch.set_num_threads(2)
    if pool:
        monkeypatch.setattr(threads, "_openmp_parallel", None)
    inputs = [torch.randn(geometry) for geometry in GEOMETRIES]
    alone = [run_both_ways(x) for x in inputs]
    with ThreadPoolExecutor(5) as callers:
        torch.testing.assert_close(list(callers.map(run_both_ways, inputs * 10)), alone * 10, rtol=0, atol=0)


def fenced(tensor):
    """A copy that ends where a page that may not be touched begins."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(copy.data_ptr() + copy.nbytes), mmap.PAGESIZE, 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


@linux_only
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_kernels_stay_within_their_memory(geometry, monkeypatch):
    torch.set_num_threads(2)
    monkeypatch.setattr(launcher, "_empty_like", fenced)
    monkeypatch.setattr(
        launcher, "_scratch", lambda size: fenced(torch.full([size - launcher._SCRATCH_GAP], torch.nan))
    )
    x = fenced(torch.randn(geometry, generator=torch.Generator().manual_seed(0)))
    torch.testing.assert_close(run_both_ways(x), expected(x))


@linux_only
def test_forked_children_and_the_end_of_the_interpreter():
    output = run_script("""
        import atexit, multiprocessing, sys, threading, time

        def child():
            torch.set_num_threads(2)
            print(works(), flush=True)

        def fork():
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join(30)
            process.kill()

        torch.set_num_threads(2)
        x.softmax(1)
        fork()  # before the kernels are imported
        first_use = threading.Thread(target=works)
        first_use.start()
        while "torchrelay.softmax.kernels" not in sys.modules:
            time.sleep(0.001)
        fork()  # while they are
        first_use.join()
        print(works(), flush=True)
        fork()
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=lambda _: works(), multiprocessing_context="fork", timeout=30
        )
        print(*loader)

        from torchrelay.softmax.kernels import threads
        threads._openmp_parallel = None
        print(works(), flush=True)
        fork()  # with the pool's threads running
        atexit.register(child)
    """)
    assert output.split() == ["True"] * 9


def test_a_second_process_loads_from_the_cache():
    tr.spatial_softmax(torch.zeros(100000, 2))
    output = run_script("""
        from torchrelay.softmax.kernels import compiler, short_rows
        print(compiler.compiled(short_rows.kernel(2, False)).cache_hits)
    """)
    assert output.split() == ["1"]


def test_no_cache_folder_and_a_cpu_without_vector_extensions(tmp_path):
    (tmp_path / "file").touch()
    output = run_script(
        "print(works())",
        NUMBA_CPU_NAME="generic",
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
    )
    assert output.split() == ["True"]


def test_a_numba_that_cannot_compile_gives_way_to_torch(monkeypatch):
    def refuse(_):
        raise PermissionError("cannot allocate executable memory")

    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(compiler, "_compile", refuse)
    with pytest.warns(tr.TorchrelayWarning, match="PermissionError: cannot allocate"):
        assert loading.cpu_kernels.__wrapped__() is None
