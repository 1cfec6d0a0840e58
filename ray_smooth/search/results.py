"""The search's results, and their three files. See docs/formats.md."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ray_smooth.errors import SmoothError
from ray_smooth.storage import FORMAT_VERSION, atomic, check_version, write_record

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
    metadata={"format_version": str(FORMAT_VERSION)},
)


@dataclass(frozen=True)
class Candidate:
    name: str
    parameter: float | None
    loss: float


@dataclass(frozen=True)
class Outcome:
    site: str
    applier: str
    scale: np.ndarray
    candidates: tuple[Candidate, ...]  # the first is no smoothing
    chosen: int

    def winner(self) -> dict[str, Any]:
        best = self.candidates[self.chosen]
        losses = {"loss": best.loss, "unsmoothed_loss": self.candidates[0].loss}
        finite = {name: loss if math.isfinite(loss) else None for name, loss in losses.items()}
        return {
            "applier": self.applier,
            "candidate": best.name,
            "parameter": best.parameter,
            **finite,
        }


def save_outcomes(folder: Path, outcomes: Sequence[Outcome], inputs: dict[str, Any]) -> None:
    (folder / WINNERS).unlink(missing_ok=True)
    with atomic(folder / SCALES) as temporary:
        scales = {outcome.site: outcome.scale for outcome in outcomes}
        save_file(scales, temporary, {"format_version": str(FORMAT_VERSION)})
    rows = [
        dict(
            zip(
                _SCHEMA.names,
                (o.site, o.applier, c.name, c.parameter, c.loss, i == o.chosen),
                strict=True,
            )
        )
        for o in outcomes
        for i, c in enumerate(o.candidates)
    ]
    with atomic(folder / CANDIDATES) as temporary:
        pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), temporary)
    winners = {outcome.site: outcome.winner() for outcome in outcomes}
    write_record(folder / WINNERS, {"inputs": inputs, "sites": winners})  # last: it marks the stage


def load_scales(path: Path, sites: Collection[str]) -> dict[str, torch.Tensor]:
    try:
        with safe_open(path, "pt") as file:
            check_version((file.metadata() or {}).get("format_version"), path)
            return {site: file.get_tensor(site) for site in sites}
    except (OSError, SafetensorError) as error:
        raise SmoothError(
            f"{path} is damaged ({error}). Delete {WINNERS} to search again."
        ) from None
