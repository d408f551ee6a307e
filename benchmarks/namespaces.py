"""Two machines on one: network namespaces that a veth pair joins. It needs iproute2, and root."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

ADDRESSES = ["10.77.0.1", "10.77.0.2"]  # They exist only inside the namespaces.
LINK = "link0"


class UnavailableError(Exception):
    """Says why there can be no namespaces here."""


@contextmanager
def two_machines(gigabits=None):
    """Yields for each machine the start of a command that runs on it. Each way, the link carries so much a second."""
    names = [f"torchrelay-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        for name in names:
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "delete", name)
        _run("ip", "-n", names[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", LINK)
            for link in ("lo", LINK):
                _run("ip", "-n", name, "link", "set", link, "up")
            if gigabits:  # The burst is 2 ms of traffic, so that an idle link saves up next to nothing.
                limits = "rate", f"{gigabits}gbit", "burst", f"{250 * gigabits}kb", "latency", "100ms"
                _run("tc", "-n", name, "qdisc", "add", "dev", LINK, "root", "tbf", *limits)
        yield [("ip", "netns", "exec", name) for name in names]


def _run(*command):
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise UnavailableError("network namespaces need iproute2") from None
    except subprocess.CalledProcessError as error:
        raise UnavailableError(f"`{' '.join(command)}` is not allowed here: {error.stderr.strip()}") from None
