"""Gives a CPU build of torch four simulated `cuda` devices. docs/gpus.md says what they can and cannot show.

`python -m tests.simcuda COMMAND...` runs a command with them, in every Python process that it starts.
"""

import ctypes
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
IS_ACTIVE = "SIMCUDA_LIBRARY" in os.environ

Counts = namedtuple("Counts", "waits kernels bytes_to_host bytes_to_device live peak has_context")
library = None  # loaded when torch is imported


def obstacle():
    """Why the simulated devices cannot be built here, if they cannot."""
    version = runpy.run_path(TORCH / "version.py")
    if any(version.get(name) for name in ("cuda", "hip", "xpu")):
        return "this is not a CPU build of torch"
    if sys.platform != "linux":
        return "this is not Linux"
    return None if shutil.which("g++") else "there is no g++"


def environment():
    """What gives a process the simulated devices. The first call compiles them, in about 15 seconds."""
    return {
        "SIMCUDA_LIBRARY": str(_built()),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH")])),
        "GLOO_SOCKET_IFNAME": "lo",
        # The CPU's kernels round by the count of threads, and a GPU's do not.
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
    }


def counts(device=None):
    """This process's totals so far. The last three are of one device, by default the current one."""
    values = (ctypes.c_int64 * len(Counts._fields))()
    library.sim_counts(library.sim_device() if device is None else device, values)
    return Counts(*values)


@contextmanager
def without_float64():
    """The devices refuse that type, as Apple's do."""
    library.sim_allow_float64(False)
    try:
        yield
    finally:
        library.sim_allow_float64(True)


def _built():
    source = HERE / "device.cpp"
    key = hashlib.sha1(source.read_bytes() + (TORCH / "version.py").read_bytes() + bytes(TORCH)).hexdigest()[:12]
    target = HERE.parents[1] / "build" / f"simcuda-{key}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{TORCH}/include"]
        libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            subprocess.run(["g++", source, *flags, *libraries, "-o", Path(folder, "built")], check=True)
            Path(folder, "built").replace(target)
    return target
