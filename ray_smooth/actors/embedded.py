"""The environment in which a Ray of our own keeps its traffic on this machine."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ray_smooth.utils.scratch import scratch

_BOOTSTRAP = "ray_bootstrap_config.yaml"
_TOKEN = ".ray/auth_token"


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """Variables for a Ray head to start under. They hold for as long as the block runs.

    A head asks the cloud metadata addresses where it runs, even with usage statistics off, unless
    its home folder has a cluster config. So it gets a home that has one, and links to all the
    rest: caches, tokens and the user's packages stay where they are.
    """
    real = Path.home()
    with scratch("home") as home:
        with suppress(OSError):  # a service account may have no home
            (real / ".cache").mkdir(exist_ok=True)
        with suppress(OSError):
            for entry in real.iterdir():
                if entry.name not in (_BOOTSTRAP, ".ray") and not (home / entry.name).exists():
                    (home / entry.name).symlink_to(entry)
        with suppress(OSError):
            _share_token(real / _TOKEN, home / _TOKEN)
        (home / _BOOTSTRAP).write_text("{}\n")
        yield {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # or a head may report that reporting is off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray use 127.0.0.1, on Linux too
        }


def _share_token(real: Path, private: Path) -> None:
    """Copy the user's Ray token into the private home, making one if there is none.

    Ray remembers its token for the life of a process, so it must outlast the private home.
    """
    if not real.exists():
        real.parent.mkdir(mode=0o700, exist_ok=True)
        real.touch(mode=0o600)
        real.write_text(secrets.token_hex(32))
    private.parent.mkdir(mode=0o700)  # Ray refuses a link here
    shutil.copy(real, private)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
