"""The file-system interface keeps the same promises on a disk and in a bucket."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import torchrelay as tr
from torchrelay import _fs

LARGE = 9 << 20  # more than one part


@pytest.fixture
def folders(tmp_path, bucket):
    return tmp_path / "run", _fs.as_location(f"{bucket.url}/run")


def write(path, data, **options):
    with _fs.atomic_file(path, size=len(data), frugal=True, **options) as out:
        out.write(data)


@pytest.mark.slow
def test_files_are_listed_read_and_removed(folders):
    for folder in folders:
        assert (folder.exists(), _fs.listing(folder)) == (False, {})
        write(folder / "a [1]*", b"one")
        write(folder / "inner" / "empty", b"")
        found = _fs.listing(folder)
        assert {name: entry.is_dir for name, entry in found.items()} == {"a [1]*": False, "inner": True}
        assert found["a [1]*"].st_size == 3
        assert sorted(folder.rglob("*")) == [folder / "a [1]*", folder / "inner", folder / "inner/empty"]
        write(folder / "a [1]*", b"two")
        assert _fs.listing(folder)["a [1]*"].stamp != found["a [1]*"].stamp
        assert pickle.loads(pickle.dumps(folder / "a [1]*")).read_bytes() == b"two"
        with pytest.raises(tr.TorchrelayError, match="is a folder"):
            write(folder / "inner", b"")
        _fs.remove(folder / "a [1]*", folder / "never")
        assert list(_fs.listing(folder)) == ["inner"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, LARGE])
def test_a_file_is_whole_or_absent(folders, bucket, size):
    data = os.urandom(size)
    for folder in folders:
        write(folder / "a", data)
        with pytest.raises(KeyboardInterrupt), _fs.atomic_file(folder / "a", frugal=True) as out:
            out.write(bytes(size))
            raise KeyboardInterrupt
        with (
            pytest.raises(_fs.AlreadyExistsError),
            _fs.atomic_file(folder / "b", force=False, frugal=True) as out,
        ):
            out.write(data)
            write(folder / "b", b"first", force=False)
        assert [path.read_bytes() for path in sorted(folder.iterdir())] == [data, b"first"]
    assert bucket.uploads() == []


@pytest.mark.slow
def test_a_folder_is_replaced_whole(folders, bucket):
    def fill(folder, files, fails=False):
        with _fs.atomic_folder(folder, keeps=lambda name: name.endswith(".md")) as new:
            for name, data in files.items():
                with new.create(name) as out:
                    out.write(data)
            assert not fails
        return new.kept

    def held(folder):
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    old, new = {"a": b"1", "b": b"2", "in/notes.md": b"3"}, {"a": os.urandom(2 << 20), "in/c": b"4"}
    for folder in folders:
        fill(folder, old)
        with pytest.raises(AssertionError):
            fill(folder, new, fails=True)
        assert held(folder) == old
        assert fill(folder, new) == ["in/notes.md"] and held(folder) == new | {"in/notes.md": b"3"}
    assert bucket.uploads() == []


@pytest.mark.slow
def test_only_the_uploads_of_a_series_are_cleared(bucket):
    for key in "run/step-1", "run/other", "run/inner/step-1", "run2/step-1", "run/step-1.parts/0":
        bucket.fs.call_s3("create_multipart_upload", Bucket=bucket.name, Key=key)
    write(_fs.as_location(f"{bucket.url}/run/step-2"), b"", series="step-*")
    assert bucket.uploads() == ["run/inner/step-1", "run/other", "run2/step-1"]


@pytest.mark.slow
def test_a_store_that_does_not_answer_is_not_empty(bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    for ask in _fs.Url.exists, _fs.listing, _fs.Url.read_bytes:
        bucket.reset()
        with pytest.raises(tr.TorchrelayError, match="bucket s3://mistyped does not exist"):
            ask(_fs.as_location("s3://mistyped/run"))
        for fault, remedy in (403, "credentials"), (500, "try again"), ("drop", "try again"):
            bucket.fault = lambda request, fault=fault: fault
            with pytest.raises(tr.TorchrelayError, match=f"{bucket.url}/run could not be read.*{remedy}"):
                ask(_fs.as_location(f"{bucket.url}/run"))


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_what_is_replaced_keeps_its_mode(tmp_path, mode):
    folder = tmp_path / "model"
    write(folder / "a", b"old")
    (folder / "a").chmod(mode)
    folder.chmod(0o700)
    with _fs.atomic_file(folder / "a"):
        assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {mode}  # before any data is in it
    with _fs.atomic_folder(folder) as new, new.create("a"):
        pass
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "a")] == [0o700, mode]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("S3://bucket//run/./a/", "s3://bucket/run/a"),
        (Path("gs://bucket/run"), "gs://bucket/run"),
        ("https://user:SECRET@host:8080/a@b.pt?signature=SECRET/x#SECRET", "https://host:8080/a@b.pt"),
        ("https://SECRET@host/a.pt", "https://host/a.pt"),
        ("s3://key:SEC/RET@bucket/a", "s3://bucket/a"),
        ("abfs://container@account.dfs.core.windows.net/a", "abfs://container@account.dfs.core.windows.net/a"),
        ("hf://owner/name@v1/a", "hf://owner/name@v1/a"),
        ("file:///tmp/a", "/tmp/a"),
    ],
)
def test_a_url_is_shown_without_its_secrets(given, shown):
    path = _fs.as_location(given)
    assert str(path) == shown and "SEC" not in repr(path)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://", "names no bucket"),
        ("simplecache::s3://bucket/a", "chains"),
        ("s4://bucket/a", "knows no store"),
        ("hf://owner/name/a", "can only be read"),
        ("https://127.0.0.1/a", "can only be read"),
    ],
)
def test_urls_that_cannot_be_written(url, words):
    with pytest.raises(tr.UsageError, match=words):
        write(_fs.as_location(url), b"")


def test_local_commands_do_not_import_fsspec(tmp_path):
    code = (
        "import sys, numpy, torchrelay as tr, torchrelay.cli; tr.torch7.save('a.t7', {'weight': numpy.ones(2)}); "
        "tr.inspect('a.t7'); assert not {'fsspec', 'asyncio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
