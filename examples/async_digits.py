"""Three workers train the digits network on one master copy, each at its own pace, and one is killed on the way.

    python examples/async_digits.py

That also starts an evaluator, as a program of its own. To follow the run with another, from a second terminal:

    python examples/async_digits.py --evaluate
"""

import argparse
import multiprocessing
import subprocess
import sys
import time

import torch
from digits import accuracy, datasets, network
from torch.nn.functional import cross_entropy

import torchrelay as tr

WORKERS = 3
STEPS = 600
BATCH = 32


def train(name, images, labels):
    torch.set_num_threads(1)
    model = network()
    with tr.ModelSync(name) as store:
        torch.manual_seed(store.worker_id)
        optimizer = tr.AsyncOptimizer(torch.optim.Adam(model.parameters()), model, store, max_staleness=8)
        store.barrier(workers=WORKERS)
        while store.version <= STEPS:
            optimizer.param_groups[0]["lr"] = 2e-3 * max(0, 1 - store.version / STEPS)
            rows = torch.randint(len(labels), [BATCH])
            optimizer.zero_grad()
            cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()


def evaluate(name):
    torch.set_num_threads(1)
    model, (_, held_out) = network(), datasets()
    with tr.ModelSync(name, observer=True) as store:
        with store.state() as state:
            state["watched"] = True
        version = 0
        while version <= STEPS:
            store.wait(min(version + 100, STEPS) if version else 0, timeout=120)
            version = store.pull(model)
            print(f"version {version}, {store.workers} workers: {accuracy(model, held_out):.1%}", flush=True)


def wait_for(evaluator, store):
    while evaluator.poll() is None:
        with store.state() as state:
            if state.get("watched"):
                return
        time.sleep(0.05)
    sys.exit("The evaluator has failed.")


def main(name):
    evaluator = subprocess.Popen([sys.executable, __file__, "--evaluate", "--name", name])
    torch.manual_seed(0)
    model, (training, held_out) = network(), datasets()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "sklearn.datasets"])  # import once for all workers
    with tr.ModelSync(name, observer=True) as store:
        store.initialize(model)
        workers = [context.Process(target=train, args=(name, *training.tensors), daemon=True) for _ in range(WORKERS)]
        wait_for(evaluator, store)
        for worker in workers:
            worker.start()

        version = store.wait(STEPS // 3, timeout=120)
        workers[0].kill()
        print(f"killed a worker at version {version}", flush=True)

        for worker in workers:
            worker.join()
        evaluator.wait()
        store.pull(model)
    print(f"final accuracy: {accuracy(model, held_out):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--name", default="async-digits", help="the store's name")
    parser.add_argument("--evaluate", action="store_true", help="only follow a run and print its accuracy")
    arguments = parser.parse_args()
    (evaluate if arguments.evaluate else main)(arguments.name)
