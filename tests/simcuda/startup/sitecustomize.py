"""Python runs this as it starts. It sets the simulated devices up around the first `import torch`."""

import ctypes
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or (spec := PathFinder.find_spec(name)) is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module):
            sys.path.insert(0, str(Path(__file__).parents[3]))
            from tests import simcuda

            del sys.path[0]
            everyone = [str(index) for index in range(int(os.environ.get("SIMCUDA_DEVICES", "4")))]
            named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(everyone)).split(",")
            visible = [name for name in named if name in everyone]
            simcuda.library = ctypes.CDLL(os.environ["SIMCUDA_LIBRARY"])
            simcuda.library.sim_start(len(visible))
            execute(module)
            from tests.simcuda import kernels, nccl, runtime

            runtime.install(visible)
            kernels.install()
            nccl.install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder())
