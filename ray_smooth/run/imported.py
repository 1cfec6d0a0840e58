"""What the user brings in place of calibrating: a run's statistics, or AngelSlim's files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_smooth.corpus.held_out import CalibrationText
from ray_smooth.errors import SmoothError
from ray_smooth.plan.layout import Layout
from ray_smooth.run import angelslim
from ray_smooth.settings.schema import TAP_GROUPS, Settings
from ray_smooth.smoothing.results import SiteResult
from ray_smooth.stats.store import TEXT, read_manifest, require_intact, stats_folder
from ray_smooth.stats.table import Stats
from ray_smooth.utils.notes import note
from ray_smooth.utils.records import file_digest


@dataclass
class Imported:
    """Statistics or scales that a run takes from elsewhere."""

    inputs: dict[str, Any] = field(default_factory=dict)
    taps: frozenset[str] = frozenset()
    folder: Path | None = None  # an earlier run's statistics
    stats: Stats | None = None  # AngelSlim's
    text: CalibrationText | None = None  # that run's, if it stored any
    has_rows: bool = False
    scales: Mapping[str, SiteResult] = field(default_factory=dict)
    scales_digest: str = ""


def read_imported(settings: Settings, layout: Layout) -> Imported | None:
    if not settings.stats and not settings.scales:
        return None
    found = Imported()
    if settings.rotate and (settings.scales or Path(str(settings.stats)).expanduser().is_file()):
        raise SmoothError(
            "AngelSlim's statistics and scales are of the unrotated model, so they do not fit "
            "rotate=true. Remove one or the other."
        )
    if settings.stats:
        path = Path(settings.stats).expanduser().resolve()
        found = (
            _from_angelslim(path, layout) if path.is_file() else _from_run(path, settings, layout)
        )
        if not found.has_rows:
            note(
                f"{path} has no sampled rows, so nothing is searched: each site that it covers "
                "takes the formula at smooth.alpha, or 0.5. The other sites are skipped."
            )
    if settings.scales:
        path = Path(settings.scales).expanduser()
        found.scales, found.scales_digest = angelslim.read_scales(path, layout), file_digest(path)
        note(f"{len(found.scales):,} sites take their scales from {path}, as they are.")
    if settings.data.path:
        note("data.path is not read, since there is no calibration.")
    return found


def calibration_inputs(settings: Settings) -> dict[str, Any]:
    options = settings.calibrate.model_dump(exclude={*TAP_GROUPS})
    if not options["gradients"]:  # such statistics have no key for it
        del options["gradients"]
    return {f"calibrate.{name}": value for name, value in options.items()}


def rotation_inputs(settings: Settings) -> dict[str, Any]:
    """The seed that chose the statistics' basis. Those of an unrotated model have no such key."""
    return {"rotation": settings.seed} if settings.rotate else {}


def _from_angelslim(path: Path, layout: Layout) -> Imported:
    stats = angelslim.read_stats(path, layout)
    return Imported({"stats": file_digest(path)}, frozenset(stats), stats=stats)


def _from_run(path: Path, settings: Settings, layout: Layout) -> Imported:
    folder = stats_folder(path)
    require_intact(folder, rows=False)
    manifest, widths = read_manifest(folder), {tap.name: tap.width for tap in layout.taps}
    for name, width in manifest.taps.items():
        if widths.get(name) != width:
            has = f"{widths[name]} there" if name in widths else "no such tap"
            raise SmoothError(
                f"stats={folder} belongs to another model: it has {width} channels at {name}, "
                f"and this model has {has}."
            )
    saved = manifest.inputs
    if saved.get("rotation") != rotation_inputs(settings).get("rotation"):
        fits = f"rotate=true seed={saved['rotation']}" if "rotation" in saved else "rotate=false"
        raise SmoothError(f"stats={folder} has its channels in another basis. It needs {fits}.")
    ours = {"calibrate.gradients": False} | calibration_inputs(settings)
    theirs = saved | {"calibrate.gradients": manifest.gradient_tokens > 0}
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            note(f"{key}={value} has no effect: {folder} was collected with {theirs[key]}.")
    text = CalibrationText.load(folder / TEXT) if TEXT in (manifest.files or {}) else None
    if not text and settings.evaluate.path:
        note(
            f"{folder} does not hold its calibration text, so nothing checks that evaluate.path "
            "has other text."
        )
    taps = frozenset(manifest.taps)
    return Imported(saved, taps, folder, text=text, has_rows=bool(manifest.row_chunks))
