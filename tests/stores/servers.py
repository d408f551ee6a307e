"""S3 servers on loopback, behind a proxy that counts requests and injects faults."""

import contextlib
import http.client
import http.server
import itertools
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import pytest

KEY, SECRET = "dummy-key", "dummy-secret"
_numbers = itertools.count()


def environment(port):
    """What a client needs, and what keeps it from the user's own keys and from any other host."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def s3_server(kind, folder):
    """Runs "moto" or "minio", and yields its port."""
    port = free_port()
    if kind == "minio":
        command, probe = ["minio", "server", str(folder), "--address", f"127.0.0.1:{port}"], "/minio/health/cluster"
    else:
        command, probe = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], "/"
    settings = {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    env = os.environ | environment(port) | settings | {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 120
        while not _answers(port, probe):
            assert process.poll() is None and time.monotonic() < deadline, f"{kind} did not start"
            time.sleep(0.1)
        yield port
    finally:
        process.kill()
        process.wait()


def _answers(port, path):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    sent: int  # bytes of the body that the client sent
    received: int = 0  # and of the body that it got


class Proxy(http.server.ThreadingHTTPServer):
    """Forwards requests to a port, and records them.

    `fault` sees each request first. It may return a status to answer with, "drop" to close the connection, "cut" to
    send half of the answer, or "lose" to forward the request and drop the answer.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.requests, self.fault = [], None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed on purpose."""

    @property
    def fetched(self):
        return sum(request.received for request in self.requests)

    def reset(self):
        self.requests, self.fault = [], None


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def forward(self):
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, dict(self.headers), size)
        self.server.requests.append(request)
        fault = "drop" if len(body) < size else self.server.fault and self.server.fault(request)
        if f"Credential={KEY}/" not in self.headers.get("Authorization", f"Credential={KEY}/"):
            fault = 403  # moto takes any key
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
            data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            status, headers = fault, [("Content-Length", len(data))]
        elif fault != "drop":
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
                passed = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
                upstream.request(self.command, self.path, body or None, passed)
                answer = upstream.getresponse()
                status, data = answer.status, answer.read()
            dropped = ("connection", "transfer-encoding", "content-length")
            headers = [(name, value) for name, value in answer.getheaders() if name.lower() not in dropped]
            stated = answer.getheader("Content-Length", 0) if self.command == "HEAD" else len(data)
            headers.append(("Content-Length", stated))
        self.close_connection |= fault in ("drop", "lose", "cut")
        if fault not in ("drop", "lose"):
            data = b"" if self.command == "HEAD" else data[: len(data) // 2] if fault == "cut" else data
            request.received = len(data)
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Bucket(Proxy):
    """A new bucket. `fs` reaches it directly, so that what a test arranges and checks is not counted."""

    def __init__(self, kind, port):
        import s3fs

        super().__init__(port)
        self.kind, self.name = kind, f"bucket-{next(_numbers)}"
        self.url = f"s3://{self.name}"
        direct = {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET}
        self.fs = s3fs.S3FileSystem(**direct, use_listings_cache=False)

    def keys(self):
        return sorted(name.removeprefix(f"{self.name}/") for name in self.fs.find(self.name))

    def uploads(self):
        """The keys of the uploads that were begun, and neither finished nor aborted."""
        return sorted(upload["Key"] for upload in self.fs.list_multipart_uploads(self.name))


@pytest.fixture(scope="session", params=["moto", *(["minio"] if shutil.which("minio") else [])])
def s3(request, tmp_path_factory):
    with s3_server(request.param, tmp_path_factory.mktemp(request.param)) as port:
        yield request.param, port


@pytest.fixture
def bucket(s3, monkeypatch):
    """An empty bucket, which this process and its children reach through the proxy."""
    with Bucket(*s3) as bucket:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            monkeypatch.delenv(name)
        for name, value in environment(bucket.port).items():
            monkeypatch.setenv(name, value)
        type(bucket.fs).clear_instance_cache()  # A client keeps the address that it was made with.
        bucket.fs.mkdir(bucket.name)
        yield bucket
        bucket.fs.clear_multipart_uploads(bucket.name)  # which MinIO would list for the next bucket too
        if keys := bucket.keys():
            bucket.fs.rm([f"{bucket.name}/{key}" for key in keys])
