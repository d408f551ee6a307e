"""Runs a command with the simulated devices, or as it is where they cannot be built."""

import os
import sys

from tests import simcuda

if reason := simcuda.obstacle():
    print(f"No simulated GPUs, because {reason}.", file=sys.stderr)
else:
    os.environ.update(simcuda.environment())
os.execvp(sys.argv[1], sys.argv[1:])
