"""Makes the export a repository on the Hugging Face Hub, in one commit."""

import json
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.sha import git_hash
from pydantic import BaseModel

from ray_smooth.checkpoint.small_files import is_loaded
from ray_smooth.checkpoint.source import is_weights
from ray_smooth.errors import SmoothError
from ray_smooth.remote.destination import LEDGER
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.ownership import CARD
from ray_smooth.settings.schema import Settings
from ray_smooth.utils.records import digest, saved_record, write_record
from ray_smooth.utils.scratch import scratch
from ray_smooth.utils.upgrade import DATA_METADATA, check_data

_OF_THE_HUB = ".gitattributes"  # a new repository has it
_MOST_IN_GIT = 1 << 26  # bytes. The hub keeps a larger file outside git


class _Ledger(BaseModel):
    """What one output folder's upload has put there. It is a file of the same commit."""

    sender: str  # a random name for that folder
    files: dict[str, list[str]] = {}  # the hashes by which the hub may know each


@dataclass(frozen=True)
class _Seen:
    commit: str | None = None  # None if there is no repository yet
    ours: Mapping[str, str] = field(default_factory=dict)  # the recorded files, each with its hash


def hub_repo(settings: Settings) -> str:
    """The id in `upload_to`. Raises if it is none, or is the model's own."""
    assert settings.upload_to
    repo = settings.upload_to.removeprefix("hf://").rstrip("/")
    try:
        validate_repo_id(repo)
        if "/" not in repo:
            raise HFValidationError
    except HFValidationError:
        raise SmoothError(
            f"upload_to={settings.upload_to} names no repository. Write hf://org/name. It takes "
            "one export, so it cannot take a sweep's."
        ) from None
    if repo.lower() == str(settings.model).lower():
        raise SmoothError(f"upload_to={settings.upload_to} is the model itself. Choose another.")
    return repo


class HubUpload:
    """It replaces and deletes only files that an upload of ours has recorded."""

    def __init__(self, repo: str, output: Output, job: Job) -> None:
        """Raises if the hub does not know the user, or if files are in the way."""
        self._repo, self._api, self._overwrite = repo, HfApi(), job.settings.overwrite
        self._export = output.quantized.folder
        self._record = output.uploads / f"{digest(f'hf://{repo}')}.json"
        saved = saved_record(self._record, _Ledger)
        self._sender = saved.sender if saved else uuid.uuid4().hex
        with self._errors():
            self._api.whoami()
            self._look([CARD, *job.source.small_files()])

    def send(self, checkpoints: Mapping[Path, Collection[str]], _: Mapping[str, bytes]) -> None:
        """Only the export goes. The hub keeps the large files that arrived before a kill."""
        if not (names := checkpoints.get(self._export)):
            return
        write_record(
            self._record, {"inputs": {"url": f"hf://{self._repo}"}, "sender": self._sender}
        )
        files = {name: CommitOperationAdd(name, self._export / name) for name in names}
        hashes = {name: _hashes(file) for name, file in files.items()}
        with self._errors():
            if not (seen := self._look(names)).commit:
                self._api.create_repo(self._repo, private=True, exist_ok=True)
                seen = self._look(names)
            changed = [
                one for name, one in files.items() if seen.ours.get(name) not in hashes[name]
            ]
            self._api.preupload_lfs_files(self._repo, changed, free_memory=False)
            if (now := self._look(names)).ours != seen.ours:  # that may have taken hours
                raise SmoothError(f"Another job has uploaded to hf://{self._repo} meanwhile.")
            ledger = DATA_METADATA | _Ledger(sender=self._sender, files=hashes).model_dump()
            stale = map(CommitOperationDelete, sorted(seen.ours.keys() - hashes.keys()))
            self._api.create_commit(
                self._repo,
                [
                    *changed,
                    *stale,
                    CommitOperationAdd(LEDGER, json.dumps(ledger, indent=1).encode()),
                ],
                commit_message="Upload the export of ray-smooth",
                parent_commit=now.commit,  # the hub refuses it if anyone has committed since
            )

    def _look(self, names: Collection[str]) -> _Seen:
        """Raises if someone else's file has one of these names, or would be loaded with them."""
        try:
            commit = self._api.model_info(self._repo).sha
        except RepositoryNotFoundError:
            return _Seen()
        tree = self._api.list_repo_tree(self._repo, recursive=True, revision=commit)
        files = (one for one in tree if isinstance(one, RepoFile) and one.path != _OF_THE_HUB)
        there = {one.path: one.lfs.sha256 if one.lfs else one.blob_id for one in files}
        ledger = self._ledger(commit) if there.pop(LEDGER, None) else _Ledger(sender="")
        ours = {name: own for name, own in there.items() if own in ledger.files.get(name, ())}
        for name in sorted(there.keys() - ours.keys()):
            if name in names or ("/" not in name and (is_loaded(name) or is_weights(name))):
                raise SmoothError(
                    f"upload_to=hf://{self._repo} already holds {name}, and ray-smooth has no "
                    "record of sending it as it is now. No setting replaces it: delete it, or "
                    "choose another repository."
                )
        if there and ledger.sender != self._sender and not self._overwrite:
            raise SmoothError(
                f"upload_to=hf://{self._repo} already holds {min(there)}, which this output_dir "
                "did not put there. Choose another repository, or set overwrite=true."
            )
        return _Seen(commit, ours)

    def _ledger(self, commit: str | None) -> _Ledger:
        with scratch("ledger") as folder:
            path = self._api.hf_hub_download(self._repo, LEDGER, revision=commit, cache_dir=folder)
            content = json.loads(Path(path).read_bytes())
        check_data(content, f"hf://{self._repo}/{LEDGER}")
        return _Ledger.model_validate(content)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except SmoothError:
            raise
        except Exception as error:  # the hub's client raises its transport's errors too
            cause = " ".join(str(error).replace(get_token() or "\0", "<token>").split())[:300]
            raise SmoothError(
                f"Cannot upload to hf://{self._repo}: {cause}\nLog in with `hf auth login`, or set "
                "HF_TOKEN, with a token that may write there. The same command goes on from what "
                "has been transferred."
            ) from None


def _hashes(file: CommitOperationAdd) -> list[str]:
    """The hub decides whether a small file goes into git, which has a hash of its own."""
    found = [file.upload_info.sha256.hex()]
    if file.upload_info.size <= _MOST_IN_GIT:
        found.append(git_hash(Path(str(file.path_or_fileobj)).read_bytes()))
    return found
