"""What the user brings in place of calibrating: a run's statistics, or AngelSlim's files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_smooth import angelslim
from ray_smooth.config import Settings
from ray_smooth.errors import SmoothError
from ray_smooth.plan.layout import Layout
from ray_smooth.search.results import Outcome
from ray_smooth.stats.store import read_manifest, stats_folder
from ray_smooth.stats.table import Stats
from ray_smooth.storage import file_digest


@dataclass
class Given:
    inputs: dict[str, Any] = field(default_factory=dict)
    taps: frozenset[str] = frozenset()
    folder: Path | None = None  # an earlier run's statistics
    imported: Stats | None = None
    has_rows: bool = False
    scales: Mapping[str, Outcome] = field(default_factory=dict)
    scales_digest: str = ""
    notes: list[str] = field(default_factory=list)


def read_given(settings: Settings, layout: Layout) -> Given | None:
    if not settings.stats and not settings.scales:
        return None
    given = Given()
    if settings.stats:
        path = Path(settings.stats).expanduser().resolve()
        given = _imported(path, layout) if path.is_file() else _saved(path, settings, layout)
        if not given.has_rows:
            given.notes.append(
                f"{path} has no sampled rows, so nothing is searched: each site that it covers "
                "takes the formula at smooth.alpha, or 0.5. The other sites are skipped."
            )
    if settings.scales:
        path = Path(settings.scales).expanduser()
        given.scales, given.scales_digest = angelslim.read_scales(path, layout), file_digest(path)
        given.notes.append(
            f"{len(given.scales):,} sites take their scales from {path}, as they are."
        )
    if settings.data.path:
        given.notes.append("data.path is not read, since there is no calibration.")
    return given


def calibration_inputs(settings: Settings) -> dict[str, Any]:
    options = settings.calibrate.model_dump(exclude={"norms", "attention", "down", "experts"})
    return {f"calibrate.{name}": value for name, value in options.items()}


def _imported(path: Path, layout: Layout) -> Given:
    stats = angelslim.read_stats(path, layout)
    return Given({"stats": file_digest(path)}, frozenset(stats), imported=stats)


def _saved(path: Path, settings: Settings, layout: Layout) -> Given:
    folder = stats_folder(path)
    manifest, widths = read_manifest(folder), {tap.name: tap.width for tap in layout.taps}
    for name, width in manifest["taps"].items():
        if widths.get(name) != width:
            has = f"{widths[name]} there" if name in widths else "no such tap"
            raise SmoothError(
                f"stats={folder} belongs to another model: it has {width} channels at {name}, "
                f"and this model has {has}."
            )
    saved = manifest["inputs"]
    notes = [
        f"{key}={value} has no effect: {folder} was collected with {saved[key]}."
        for key, value in calibration_inputs(settings).items()
        if saved.get(key, value) != value
    ]
    has_rows = bool(manifest["row_chunks"])
    return Given(saved, frozenset(manifest["taps"]), folder, has_rows=has_rows, notes=notes)
