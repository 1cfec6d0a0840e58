"""Copies a run's published results to a URL, such that half an upload never loads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ray_smooth.checkpoint.source import is_other_weights
from ray_smooth.errors import SmoothError
from ray_smooth.remote.store import Store, Stored, in_parallel
from ray_smooth.run.output import Output
from ray_smooth.utils.progress import Progress
from ray_smooth.utils.records import digest, saved_record, write_record

_LAST = "config.json"  # no loader takes a folder that lacks it
_NAMES = ("model", "quantized", "report.html", "summary.json")


class Upload:
    """A record in the output folder lists what has gone to this URL, so that none goes twice."""

    def __init__(self, url: str, output: Output, overwrite: bool) -> None:
        """Raises if the URL cannot be listed, or holds results that this folder did not send."""
        self._store, self._root = Store(url), output.root
        self._record = output.uploads / f"{digest(self._store.url)}.json"
        saved = saved_record(self._record, {"objects": dict})
        # By name: the file's size and time, then its object's. None while it is being sent.
        self._sent: dict[str, list[int] | None] = saved["objects"] if saved else {}
        taken = (name for name in self._store.list() if name.split("/")[0] in _NAMES)
        if not overwrite and (others := sorted(set(taken) - self._sent.keys())):
            foreign = [name for name in others if not saved or _is_loaded(name)]
            if foreign:
                raise SmoothError(
                    f"upload_to={url} already holds {foreign[0]}, which this output_dir did not "
                    "put there. Choose another URL, or set overwrite=true."
                )

    def send(self, folders: Sequence[Path], files: Sequence[Path]) -> None:
        there = self._store.list()
        groups = [self._changed(_files_in(folder), there) for folder in folders]
        loose = self._changed(files, there)
        total = sum(self._stamp(name)[0] for names in (*groups, loose) for name in names)
        with Progress("upload", total, "B", 0, lambda *_: None) as bar:
            for folder, changed in zip(folders, groups, strict=True):
                self._send_checkpoint(folder, changed, there, bar)
            self._send(loose, bar)

    def _send_checkpoint(
        self, folder: Path, changed: list[str], there: Mapping[str, Stored], bar: Progress
    ) -> None:
        last, own = f"{folder.name}/{_LAST}", set(map(self._name, _files_in(folder)))
        # A loader would take an earlier result's weights or settings beside the new ones.
        stale = [
            name
            for name in there.keys() - own
            if name.startswith(f"{folder.name}/") and (name in self._sent or _is_loaded(name))
        ]
        if not changed and not stale:
            return
        for name in [last, *stale] if last in there else stale:
            self._store.delete(name)
            self._sent.pop(name, None)
        self._send([name for name in changed if name != last], bar)
        self._send([last], bar)

    def _send(self, names: Sequence[str], bar: Progress) -> None:
        def done(name: str, stored: Stored) -> None:
            self._sent[name] = [*self._stamp(name), stored.size, stored.time_ns]
            self._save()
            bar.advance(stored.size)

        self._sent |= dict.fromkeys(names)
        self._save()
        in_parallel(lambda name: self._store.write(name, self._root / name), names, done)

    def _changed(self, paths: Sequence[Path], there: Mapping[str, Stored]) -> list[str]:
        def is_sent(name: str) -> bool:
            stored = there.get(name)
            known = stored and [*self._stamp(name), stored.size, stored.time_ns]
            return known is not None and self._sent.get(name) == known

        return [name for name in map(self._name, paths) if not is_sent(name)]

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _stamp(self, name: str) -> tuple[int, int]:
        status = (self._root / name).stat()
        return status.st_size, status.st_mtime_ns

    def _save(self) -> None:
        write_record(self._record, {"inputs": {"url": self._store.url}, "objects": self._sent})


def _files_in(folder: Path) -> list[Path]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in paths if ".git" not in path.relative_to(folder).parts]


def _is_loaded(name: str) -> bool:
    return is_other_weights(name.partition("/")[2]) or name.endswith((".json", ".jinja"))
