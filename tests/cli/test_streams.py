import subprocess
import sys

import numpy as np
import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [(">&-", 0, ""), (">/dev/full", 1, "Error: The report could not be printed: No space left on device.\n")],
)
def test_a_closed_or_full_standard_output(redirection, status, message, tmp_path):
    np.savez(tmp_path / "model.npz", weight=np.ones(2, np.float32))
    command = f"'{sys.executable}' -m torchrelay release model.npz -o out.safetensors {redirection}"
    done = subprocess.run(command, shell=True, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (status, message) and (tmp_path / "out.safetensors").exists()
