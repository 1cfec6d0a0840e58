"""A place in an object store, through pyarrow's file systems, with our own errors."""

import io
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
from pyarrow import fs

from ray_smooth.errors import SmoothError

T = TypeVar("T")
Content = Path | bytes

THREADS = 8
_TRIES, _GCS_SECONDS = 5, 60  # for each request to S3, and to GCS
_BLOCK_BYTES = 1 << 24
_UNFINISHED = ".ray-smooth-unfinished"
_SECRET_NAMES = re.compile("(AWS|AZURE|GOOGLE)_.*(KEY|KEY_ID|TOKEN|SECRET)$")


@dataclass(frozen=True)
class Stored:
    """What tells one version of an object from another."""

    size: int
    time_ns: int


class Store:
    """The objects under a URL, by their names relative to it."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        scheme, _, rest = self.url.partition("://")
        host, _, path = rest.partition("/")
        try:
            self._files, top = _file_system(scheme, host)
        except (OSError, pa.ArrowException) as error:
            raise SmoothError(
                f"Cannot open {url} ({_without_secrets(error)}). URLs start with s3://, gs://, "
                "abfs://, hdfs:// or file://."
            ) from None
        self._root = _root(scheme, top, path)

    def list(self) -> dict[str, Stored]:
        selector = fs.FileSelector(self._root, recursive=True, allow_not_found=True)
        with self._errors("list", ""):
            infos = self._files.get_file_info(selector)
        files = (info for info in infos if info.is_file and not info.path.endswith(_UNFINISHED))
        return {info.path.removeprefix(f"{self._root}/"): _stored(info) for info in files}

    def find(self, name: str) -> Stored | None:
        with self._errors("find", name):
            info = self._files.get_file_info(self._path(name))
        return _stored(info) if info.is_file else None

    def read(self, name: str, start: int, length: int) -> bytes:
        with self._errors("read", name), self._files.open_input_file(self._path(name)) as file:
            if len(data := file.read_at(length, start)) != length:
                raise OSError(f"{len(data):,} of {length:,} bytes came")
        return data

    def write(self, name: str, content: Content) -> Stored:
        """The object appears only when it is whole."""
        has_folders = self._files.type_name in ("local", "hdfs")  # and shows a file as it grows
        written = f"{name}{_UNFINISHED}" if has_folders else name
        with self._errors("write", name):
            if has_folders:
                self._files.create_dir(self._path(name).rpartition("/")[0])
            with opened(content) as local, self._open_to_write(written) as file:
                shutil.copyfileobj(local, file, _BLOCK_BYTES)
            if has_folders:
                self._files.move(self._path(written), self._path(name))
            info = self._files.get_file_info(self._path(name))
            if info.size != size_of(content):
                raise OSError(f"it has {info.size} of {size_of(content)} bytes")
        return _stored(info)

    def delete(self, name: str) -> None:
        with self._errors("delete", name):
            self._files.delete_file(self._path(name))

    def _open_to_write(self, name: str) -> Any:
        return self._files.open_output_stream(self._path(name), compression=None)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _errors(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise SmoothError(
                f"Cannot {verb} {f'{self.url}/{name}'.rstrip('/')}: {_without_secrets(error)}\n"
                "Check the URL, and the credentials in the environment. The same command goes on "
                "from what has been transferred."
            ) from None


def opened(content: Content) -> BinaryIO:
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def size_of(content: Content) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)


def in_parallel(
    work: Callable[[T], Any], items: Sequence[T], done: Callable[[T, Any], None]
) -> None:
    """`done` gets each item and its result, in this thread. The first error ends the rest."""
    threads = ThreadPoolExecutor(THREADS)
    try:
        calls = {threads.submit(work, item): item for item in items}
        for call in as_completed(calls):
            done(calls[call], call.result())
    finally:
        threads.shutdown(cancel_futures=True)


def _file_system(scheme: str, host: str) -> tuple[Any, str]:
    if scheme in ("gs", "gcs"):  # its own limit is 15 minutes for each request
        return fs.FileSystem.from_uri(f"{scheme}://{host}/?retry_limit_seconds={_GCS_SECONDS}")
    if scheme != "s3":
        return fs.FileSystem.from_uri(f"{scheme}://{host}/")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    given = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
    region = given if endpoint else fs.resolve_s3_region(host)  # which asks Amazon
    retries = fs.AwsStandardS3RetryStrategy(max_attempts=_TRIES)
    # In the background, the parts of an upload would queue in memory without limit.
    options = {"retry_strategy": retries, "background_writes": False}
    return fs.S3FileSystem(endpoint_override=endpoint, region=region, **options), host


def _root(scheme: str, top: str, path: str) -> str:
    root = f"{top.rstrip('/')}/{path}".rstrip("/")
    return root.lstrip("/") if scheme.startswith("abfs") else root  # Azure takes no leading slash


def _stored(info: Any) -> Stored:
    # A store may give the time more finely in a listing than for one object.
    return Stored(info.size, (info.mtime_ns or 0) // 10**9 * 10**9)


def _without_secrets(error: Exception) -> str:
    """A server's message may quote the key that it was given."""
    text = str(error).strip().partition("\n")[0]
    for name, value in os.environ.items():
        if len(value) > 3 and _SECRET_NAMES.match(name):
            text = text.replace(value, f"${name}")
    return text
