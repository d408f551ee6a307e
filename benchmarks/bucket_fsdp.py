"""The `fsdp` benchmark's two ranks, on the `bucket` benchmark's MinIO. `minio` must be on the path.

The peer is `torch.distributed.checkpoint`, which reaches a URL through fsspec. A time lasts until both ranks are done.
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

import torchrelay as tr
from benchmarks import bucket, fsdp
from benchmarks.harness import Row
from tests.support import jobs


def rows():
    with (
        bucket.minio() as ports,
        tempfile.TemporaryDirectory() as folder,
        jobs.agent(fsdp.RANKS, "-m", "benchmarks.bucket_fsdp", folder, *map(str, ports)) as job,
    ):
        output = job.communicate()[0]
        assert job.returncode == 0, output
        return [Row(**fields) for fields in json.loads(Path(folder, "rows.json").read_text())]


def rows_of_this_rank(ports):
    model, optimizer = fsdp.build_sharded()
    peer_save, peer_load = fsdp.peer_calls(model, optimizer, "s3://bench/peer")

    def ours(call):
        return fsdp.on_all(lambda: call("s3://bench/ours", model=model, optimizer=optimizer))

    forget = fsdp.on_all(lambda: optimizer.state.clear())
    saves = bucket.compare("save 1 GB from 2 ranks", fsdp.PEER, ours(tr.save), peer_save, ports, dist.barrier)
    loads = bucket.compare("load 1 GB into 2 ranks", fsdp.PEER, ours(tr.load), peer_load, ports, forget)
    return [saves[0], loads[0], saves[1], loads[1]]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = [dataclasses.asdict(row) for row in rows_of_this_rank([int(port) for port in sys.argv[2:]])]
    if dist.get_rank() == 0:
        Path(sys.argv[1], "rows.json").write_text(json.dumps(found))
    dist.destroy_process_group()
