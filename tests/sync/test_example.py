import re
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_digits_reach_97_percent_with_an_evaluator_and_a_killed_worker(root, name, leftovers):
    command = [sys.executable, root / "examples" / "async_digits.py", "--name", name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "killed a worker" in result.stdout
    *_, last_seen = re.findall(r"version (\d+), \d workers", result.stdout)
    assert int(last_seen) > 600
    assert float(re.search(r"final accuracy: ([\d.]+)%", result.stdout)[1]) >= 97
    assert not leftovers()
