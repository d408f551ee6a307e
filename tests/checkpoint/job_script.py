"""Run on two ranks by test_ranks.py. Each rank works in a directory of its own, where `shared` is common to both."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import torchrelay as tr

ROOT, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


def error_of(call):
    try:
        call()
    except tr.TorchrelayError as error:
        return str(error)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def first_attempt():
    """Leaves results in the store that would be wrong for the next attempt."""
    run = tr.Checkpoints("shared/run")
    run.resume()
    run.save(1, rank=RANK)
    if RANK == 1:
        os._exit(1)
    time.sleep(60)


def main():
    seen = {}
    time.sleep(0.3 if RANK == 0 else 0)
    seen["resumed"] = tr.Checkpoints("shared/run").resume()  # before there is a process group

    if "TORCHELASTIC_RUN_ID" not in os.environ:
        dist.init_process_group("gloo")
    if RANK == 0:
        tr.save("shared/best", alone=True)
        time.sleep(0.2)
    for turn in range(2):
        tr.save("shared/last", rank=RANK, turn=turn)
        seen[f"turn {turn}"] = tr.load("shared/last")["turn"] >= turn
    seen["written by"] = tr.load("shared/last")["rank"]
    seen["refused"] = error_of(lambda: tr.save("shared/bad", value=print if RANK == 0 else 1))
    seen["unwritable"] = error_of(lambda: tr.save("shared", value=1))

    background = tr.Checkpoints("shared/background", background=True)
    background.save(5, weight=torch.ones(3))
    background.wait()
    seen["background"] = os.listdir("shared/background")

    # Only rank 0 has the moving average, whose loading code it runs on its own.
    average = torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2))
    tr.Checkpoints("shared/average").save(1, average=average)
    seen["returned"] = list(tr.Checkpoints("shared/average").resume(**({} if RANK else {"average": average})))

    local, weight = tr.Checkpoints("local"), torch.zeros(1)
    local.save(1, weight=torch.ones(1))
    seen["unseen"] = error_of(lambda: local.resume(weight=weight))
    if RANK == 1:
        Path("local").mkdir()
        os.link("shared/last", "local/step-00000001.safetensors")
    seen["differs"] = error_of(lambda: local.resume(weight=weight))
    seen["weight"] = weight.item()

    (ROOT / f"seen-{RANK}.json").write_text(json.dumps(seen))
    wait_for(ROOT / f"seen-{1 - RANK}.json")
    if dist.is_initialized():
        dist.destroy_process_group()


def late():
    """Rank 1 makes its only call after rank 0 has left."""
    if RANK == 0:
        tr.save("shared/only", rank=0)
        (ROOT / "left").touch()
    else:
        wait_for(ROOT / "left")
        time.sleep(1)
        tr.save("shared/only", rank=1)
        assert tr.load("shared/only") == {"rank": 1}


if __name__ == "__main__":
    home = ROOT / f"node-{RANK}"
    if not home.exists():
        home.mkdir()
        (home / "shared").symlink_to(ROOT)
    os.chdir(home)
    if sys.argv[2] == "late":
        late()
    elif os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        first_attempt()
    else:
        main()
