"""The search's results, and their three files. See docs/formats.md."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Layer, Site, sites_by_layer
from ray_smooth.utils.devices import CPU
from ray_smooth.utils.files import changed_files, list_files
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.records import Record, StageRecord, atomic, read_record, write_record
from ray_smooth.utils.upgrade import DATA_METADATA, check_data

SCALES, CANDIDATES, WINNERS = "scales.safetensors", "search.parquet", "search.json"
NONE, LEVEL = "none", "level"

_SCHEMA = pa.schema(
    {
        "site": pa.string(),
        "applier": pa.string(),
        "candidate": pa.string(),
        "parameter": pa.float64(),
        "loss": pa.float64(),
        "chosen": pa.bool_(),
    },
    metadata=DATA_METADATA,
)


class SearchRecord(StageRecord):
    sites: dict[str, Record]  # each one's `SiteResult.winner`
    survey: list[Record]


@dataclass(frozen=True)
class Candidate:
    name: str
    parameter: float | None
    loss: float


@dataclass(frozen=True)
class SiteResult:
    site: str
    applier: str
    scale: np.ndarray
    candidates: tuple[Candidate, ...]  # the first is no smoothing
    chosen: int
    aligned: bool = False  # whether the scale counts on steps that are powers of two

    def winner(self) -> dict[str, Any]:
        best = self.candidates[self.chosen]
        losses = {"loss": best.loss, "unsmoothed_loss": self.candidates[0].loss}
        finite = {name: loss if math.isfinite(loss) else None for name, loss in losses.items()}
        return {
            "applier": self.applier,
            "candidate": best.name,
            "parameter": best.parameter,
            **finite,
            **({"aligned": True} if self.aligned else {}),
        }


def save_results(
    folder: Path,
    results: Sequence[SiteResult],
    origin: Mapping[str, Any],
    survey: Sequence[SiteResult] = (),
) -> None:
    """Write the three files. `origin` goes into the record, and says what they depend on."""
    (folder / WINNERS).unlink(missing_ok=True)
    with atomic(folder / SCALES) as temporary:
        scales = {result.site: result.scale for result in results}
        temporary.write_bytes(save(scales, DATA_METADATA))
    rows = [
        dict(zip(_SCHEMA.names, (o.site, o.applier, *astuple(c), i == o.chosen), strict=True))
        for o in results
        for i, c in enumerate(o.candidates)
    ]
    with atomic(folder / CANDIDATES) as temporary:
        pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), temporary)
    winners = {result.site: result.winner() for result in results}
    curves = [{"site": o.site, "applier": o.applier, "losses": _by_alpha(o)} for o in survey]
    record = {**origin, "files": list_files(folder, [SCALES, CANDIDATES])}
    # Last, since it marks the stage as done.
    write_record(folder / WINNERS, record | {"sites": winners, "survey": curves})


def _by_alpha(result: SiteResult) -> list[tuple[float | None, float]]:
    tried = (c for c in result.candidates if c.name != LEVEL and math.isfinite(c.loss))
    return [(candidate.parameter, candidate.loss) for candidate in tried]


def load_candidates(folder: Path) -> dict[str, list[dict[str, Any]]]:
    """Each site's rows of search.parquet."""
    with _reading(folder / CANDIDATES):
        rows = pq.read_table(folder / CANDIDATES).to_pylist()
    return lists_by_key((row["site"], row) for row in rows)


def load_results(folder: Path) -> list[SiteResult]:
    """Read back what one task of the search has saved."""
    record = read_record(folder / WINNERS)
    for name in changed_files(folder, record["files"]):
        raise SmoothError(f"{folder / name} is damaged. Delete {folder.parent} to search again.")
    with _reading(folder / SCALES):
        scales = load_file(folder / SCALES)
    return [
        SiteResult(
            site,
            rows[0]["applier"],
            scales[site],
            tuple(Candidate(row["candidate"], row["parameter"], row["loss"]) for row in rows),
            [row["chosen"] for row in rows].index(True),
            "aligned" in record["sites"][site],
        )
        for site, rows in load_candidates(folder).items()
    ]


def load_scales(path: Path, sites: Collection[str]) -> dict[str, torch.Tensor]:
    with _reading(path), safe_open(path, "pt") as file:
        check_data(file.metadata() or {}, path)
        return {site: file.get_tensor(site) for site in sites}


@dataclass(frozen=True)
class SavedFolds:
    """Sites, and where their scales lie. A task need not read the header, which lists them all."""

    sites: Sequence[Site]
    scales: Shards

    @classmethod
    def open(cls, path: Path, sites: Sequence[Site]) -> Self:
        load_scales(path, ())  # refuses a damaged or a newer file
        return cls(sites, Shards.of_files(path.parent, [path.name]))

    def only(self, sites: Sequence[Site]) -> Self:
        return replace(self, sites=sites, scales=self.scales.only(site.name for site in sites))

    def by_layer(self, layers: Iterable[Layer]) -> dict[Layer, Self]:
        sites = sites_by_layer(self.sites)
        return {layer: self.only(sites.get(layer, ())) for layer in layers}

    def load(self, device: torch.device = CPU) -> Folds:
        scales = self.scales.on(device)
        return Folds(self.sites, {site.name: scales.read(site.name) for site in self.sites})


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, pa.ArrowException) as error:
        raise SmoothError(f"{path} is damaged ({error}). Delete it to search again.") from None
