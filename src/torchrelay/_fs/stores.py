"""Every call into fsspec, which is imported when a URL is first used.

Only a store's own answer that nothing is there counts as absence. Any other failure is a `TorchrelayError` that quotes
no secret, and is never an `OSError`, which callers may take for a missing file.
"""

import contextlib
import os
import re
import time
import urllib.parse
from collections.abc import Callable, Iterator
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from torchrelay._errors import MissingExtraError, TorchrelayError, UsageError

_T = TypeVar("_T")
# fsspec leaves these names to each back end. The first that an entry has is used.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "xet_hash", "Last-Modified")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
_LOGIN = re.compile(r"[^/@:?]*:(?![0-9]+/)[^@?]*@")  # a password may hold a slash
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=[^\s?])\?[^\s'\"]+")
_WEB_PAUSES = (0.2, 1.0, 3.0)  # in seconds, between the tries of one request


class Status(NamedTuple):
    """What a store or a disk says of an entry. `stamp` changes whenever a file's content does."""

    is_dir: bool
    st_size: int
    st_mtime: float
    stamp: str


class _Memory(NamedTuple):
    """A store's answers, by key."""

    statuses: dict[str, Status | None]
    listings: dict[str, dict[str, Status]]


class Store:
    """One bucket or host, as one URL named it. A key is a path within it."""

    def __init__(self, scheme: str, login: str, host: str, query: str, given: str) -> None:
        self._scheme, self._login, self._host, self._query, self._given = scheme, login, host, query, given
        self._connection: tuple[int, Any] | None = None
        self._has_bucket = False
        self._memory: _Memory | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None, "_memory": None}

    @property
    def is_writable(self) -> bool:
        return not self._query  # which names a version, or is a signature

    @property
    def fs(self) -> Any:
        """The back end, which a forked child makes anew."""
        if self._connection is None or self._connection[0] != os.getpid():
            import fsspec

            from torchrelay._fs.event_loop import outlast_shutdown

            try:
                fsspec.get_filesystem_class(self._scheme)
            except ImportError as error:
                raise MissingExtraError(
                    f"{self.shown(self._given)} needs a package that is not installed. {str(error).rstrip('.')}."
                ) from None
            except ValueError:
                raise UsageError(f"fsspec knows no store called {self._scheme}://. Check the URL.") from None
            fs = self._connect(fsspec)
            if fs.async_impl:
                outlast_shutdown(fs.loop)
            self._connection = os.getpid(), fs
        return self._connection[1]

    def shown(self, key: str) -> str:
        return f"{self._scheme}://{self._host}/{key}" if key else f"{self._scheme}://{self._host}"

    def address(self, key: str) -> str:
        """The URL that the back end gets, with its secrets."""
        return f"{self._scheme}://{self._login}{self._host}/{key}{self._query}"

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """Within the block, the `known_` methods ask nothing twice, and find a file in its folder's listing."""
        outer, self._memory = self._memory, self._memory or _Memory({}, {})
        try:
            yield
        finally:
            self._memory = outer and self._memory

    def known_status(self, key: str) -> Status | None:
        if (memory := self._memory) is None:
            return self.status(key)
        folder, _, name = key.rpartition("/")
        if key and (beside := memory.listings.get(folder)):
            return beside.get(name)
        return memory.statuses[key] if key in memory.statuses else memory.statuses.setdefault(key, self.status(key))

    def known_listing(self, key: str) -> dict[str, Status]:
        return (self._memory and self._memory.listings.get(key)) or self.listing(key)

    def status(self, key: str) -> Status | None:
        info = self._ask(key, lambda: self.fs.info(self.address(key)))
        return None if info is None else _status(info)

    def listing(self, key: str) -> dict[str, Status]:
        entries = self._ask(key, lambda: self.fs.ls(self.address(key), detail=True)) or []
        # A file lists as itself, and so does the empty object by which a web console marks a folder.
        own = self.fs._strip_protocol(self.address(key)).strip("/") if entries else ""
        names = ((entry["name"].strip("/"), entry) for entry in entries)
        found = {name.rpartition("/")[2]: _status(entry) for name, entry in names if name != own}
        if memory := self._memory:
            memory.listings[key] = found
        return found

    def read(self, key: str) -> bytes | None:
        return self._ask(key, lambda: self.fs.cat_file(self.address(key)))

    def open(self, key: str) -> Callable[[int, int], bytes | None]:
        """A function that any thread may call for the bytes from `start` to `stop`, or None if the file is gone."""
        handle: Any = self._ask(key, lambda: self.fs.open(self.address(key), "rb", cache_type="none"))

        def fetch(start: int, stop: int) -> bytes:
            # An open file's own fetcher holds to one version of the object, on the stores that can.
            if hasattr(handle, "cache"):
                return handle.cache.fetcher(start, stop)
            return self.fs.cat_file(self.address(key), start=start, end=stop)

        return lambda start, stop: self._ask(key, lambda: fetch(start, stop))

    def remove(self, key: str) -> None:
        with self.writing(key, "deleted"), contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.address(key))

    def abort_uploads(self, folder: str, pattern: str) -> None:
        """Drop the unfinished uploads of a folder's matching entries, and of all inside those.

        That takes a back end that can list them. Other stores let theirs expire.
        """
        prefix = folder and f"{folder}/"
        with contextlib.suppress(Exception):  # Many roles may write and may not do this, which only costs space.
            for upload in self.fs.list_multipart_uploads(self._host):
                key = upload["Key"]
                if key.startswith(prefix) and fnmatchcase(key.removeprefix(prefix).partition("/")[0], pattern):
                    with contextlib.suppress(FileNotFoundError):  # MinIO also lists those of other buckets.
                        self.fs.abort_mpu(self._host, upload["Key"], upload["UploadId"])

    @contextlib.contextmanager
    def writing(self, key: str, verb: str = "written") -> Iterator[None]:
        """Wraps the calls that change the store, and explains their failure."""
        if not self.is_writable:
            raise UsageError(f"{self.shown(key)} can only be read. Write to a disk or a bucket, and upload from there.")
        try:
            yield
        except TorchrelayError:
            raise
        except Exception as error:
            raise self._failure(key, verb, error) from None
        finally:
            self._memory = self._memory and _Memory({}, {})

    def _connect(self, fsspec: Any) -> Any:
        return fsspec.url_to_fs(self.address(self._given), use_listings_cache=False)[0]

    def _ask(self, key: str, request: Callable[[], _T]) -> _T | None:
        """The answer to `request`, or None if the store says that `key` is not there."""
        try:
            return request()
        except TorchrelayError:
            raise
        except FileNotFoundError:
            self._check_bucket()
            return None
        except Exception as error:
            raise self._failure(key, "read", error) from None

    def _check_bucket(self) -> None:
        """Refuse a bucket that does not exist, whose mistyped name would pass for an empty folder."""
        try:
            self._has_bucket = self._has_bucket or bool(self.fs.info(self.address("")))
        except FileNotFoundError:
            if self._scheme != "memory":  # whose folders come with their first file
                raise TorchrelayError(f"The bucket {self.shown('')} does not exist. Check its name.") from None
        except Exception:
            pass  # A role may be confined to one folder.

    def _failure(self, key: str, verb: str, error: BaseException) -> TorchrelayError:
        cause = f"{type(error).__name__}: {error}"
        for secret in filter(None, (self._query, self._login)):
            cause = cause.replace(secret, "")
        cause = " ".join(_SECRETS.sub("", cause).split())[:300].rstrip(".:")
        if isinstance(error, PermissionError) or re.search(r"(?i)credential|forbidden|\b40[13]\b", cause):
            remedy = "Check your credentials, and what they permit"
        elif isinstance(error, FileNotFoundError):
            remedy = "Check that the bucket exists, and that nothing else is writing this file"
        else:
            remedy = "Check the URL, the network and the store, and try again"
        return TorchrelayError(f"{self.shown(key)} could not be {verb}: {cause}. {remedy}.")


class _Hub(Store):
    """The Hugging Face Hub. A repository is read at the commit that its branch had when it was first asked for."""

    is_writable = False
    _commit: str | None = None

    def address(self, key: str) -> str:
        path = f"{self._host}/{key}"
        if path.rstrip("/").count("/") < (2 if self._host in ("datasets", "spaces", "buckets") else 1):
            raise FileNotFoundError(path)
        place = self.fs.resolve_path(path)
        if not hasattr(place, "repo_id"):  # A bucket has no commits.
            self.fs.invalidate_cache()
            return path
        if self._commit is None:
            from huggingface_hub import HfApi

            api = HfApi(self.fs.endpoint, self.fs.token)
            self._commit = api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"{kind}{place.repo_id}@{self._commit}/{place.path_in_repo}"

    def _connect(self, fsspec: Any) -> Any:
        return fsspec.filesystem(self._scheme, skip_instance_cache=True)  # A shared one remembers a refusal.

    def _check_bucket(self) -> None:
        try:
            self.address(self._given)
        except FileNotFoundError:
            raise TorchrelayError(
                f"{self.shown(self._given)} names no repository and revision that the Hub shows you. Write it as "
                "hf://OWNER/NAME, and run `hf auth login` if it is private."
            ) from None


class _Web(Store):
    """A web server, which has files and no folders. Its back end retries nothing, and calls every failure absence."""

    is_writable = False

    def address(self, key: str) -> str:
        return super().address(urllib.parse.quote(key, safe="/%:@!$&'()*+,;=~"))

    def status(self, key: str) -> Status | None:
        found = super().status(key)
        if found and found.st_size < 0:
            raise self._no_ranges(key)
        return found

    def listing(self, key: str) -> dict[str, Status]:
        return {}

    def _connect(self, fsspec: Any) -> Any:
        return fsspec.filesystem(self._scheme, encoded=True)  # A signature covers the URL as it was spelled.

    def _ask(self, key: str, request: Callable[[], _T]) -> _T | None:
        pauses = iter(_WEB_PAUSES)
        while True:
            try:
                return request()
            except TorchrelayError:
                raise
            except Exception as error:
                cause = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
                code = 404 if isinstance(cause, FileNotFoundError) else getattr(cause, "status", None) or 500
                # A signature is for one file, so the server refuses to speak of those beside it.
                if code in (404, 410) or (code in (401, 403) and self._query and key != self._given):
                    return None
                if "range request" in str(cause):
                    raise self._no_ranges(key) from None
                if (code < 500 and code not in (408, 429)) or (pause := next(pauses, None)) is None:
                    raise self._failure(key, "read", cause) from None
            time.sleep(pause)

    def _no_ranges(self, key: str) -> TorchrelayError:
        return TorchrelayError(f"The server of {self.shown(key)} does not send parts of it. Download it first.")


def store_of(scheme: str, rest: str) -> tuple[Store, str]:
    """The store and the key of a URL, of which `rest` follows the two slashes."""
    is_web = scheme in ("http", "https")
    found = re.match(r"[^/?]*@" if is_web else _LOGIN, rest)
    login = found[0] if found else ""
    place, mark, query = (rest.partition("#")[0] if is_web else rest)[len(login) :].partition("?")
    host, _, key = place.lstrip("/").partition("/")
    if not host:
        raise UsageError(f"{scheme}:// names no bucket or host. Write it as {scheme}://NAME/PATH.")
    key = key.rstrip("/") if is_web else "/".join(part for part in key.split("/") if part not in ("", "."))
    kind = _Web if is_web else _Hub if scheme == "hf" else Store
    return kind(scheme, login, host, mark + query, key), key


def _status(info: dict[str, Any]) -> Status:
    when = next(filter(None, map(info.get, _TIME_KEYS)), 0)
    seconds = when.timestamp() if isinstance(when, datetime) else when if isinstance(when, int | float) else 0
    version = str(next(filter(None, map(info.get, _VERSION_KEYS)), seconds)).strip('"')
    is_dir = info["type"] == "directory"
    size = 0 if is_dir else -1 if info["size"] is None or not info.get("partial", True) else int(info["size"])
    return Status(is_dir, size, seconds, f"{size} {version}")
