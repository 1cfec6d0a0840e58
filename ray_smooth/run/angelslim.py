"""Reads AngelSlim's smooth_stats.json and smooth_alpha_search.json."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ray_smooth.errors import SmoothError
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.names import unwrapped
from ray_smooth.plan.site import Site, Tap
from ray_smooth.plan.spellings import angelslim_names
from ray_smooth.smoothing.results import NONE, Candidate, SiteResult
from ray_smooth.stats.table import Stats, TapStats
from ray_smooth.utils.text import read_json

_VECTORS = ("absmax", "ema", "smooth_weight")


def read_stats(path: Path, layout: Layout) -> Stats:
    content = read_json(path, _compact)
    if "results" in content:
        raise SmoothError(f"{path} holds the results of AngelSlim's search. Name it in scales=.")
    found = {}
    for key, tap, entry in _entries(path, content, layout, "absmax"):
        calls = entry.get("call_count", 1)
        if isinstance(calls, bool) or not isinstance(calls, int) or not 0 <= calls < 2**62:
            raise SmoothError(f"{path}: the call_count of {key} is not a count.")
        if entry["absmax"] is not None and calls:
            found[tap.name] = _tap_stats(
                _vector(path, key, entry, "absmax", tap),
                _vector(path, key, entry, "absmax" if entry.get("ema") is None else "ema", tap),
                calls,
            )
    if not found:
        raise SmoothError(f"{path} holds no statistics.")
    # An expert that no token reached is left as it is, and counted.
    reached = {tap.layer for tap in layout.taps if tap.name in found and tap.expert is not None}
    for tap in layout.taps:
        if tap.expert is not None and tap.layer in reached and tap.name not in found:
            zeros = np.zeros(tap.width, np.float32)
            found[tap.name] = _tap_stats(zeros, zeros, 0)
    return Stats({tap.name: found[tap.name] for tap in layout.taps if tap.name in found})


def read_scales(path: Path, layout: Layout) -> dict[str, SiteResult]:
    content = read_json(path, _compact)
    results = content.get("results", content)
    if not isinstance(results, dict):
        raise SmoothError(f'{path}: "results" must be an object.')
    sites = {s.taps[0]: s for s in layout.sites if isinstance(s, Site) and s.applier == "down"}
    found = {}
    for key, tap, entry in _entries(path, results, layout, "smooth_weight"):
        if tap.name not in sites:
            raise SmoothError(f"{path}: {key} is not the down projection of a gated MLP.")
        scale, site = _vector(path, key, entry, "smooth_weight", tap), sites[tap.name]
        if not (scale > 0).all():
            raise SmoothError(f"{path}: the smooth_weight of {key} must be above 0.")
        alpha = entry.get("alpha")
        alpha = alpha if isinstance(alpha, float) and math.isfinite(alpha) else None
        tried = Candidate(NONE, None, math.nan), Candidate("imported", alpha, math.nan)
        found[site.name] = SiteResult(site.name, site.applier, scale, tried, 1)
    if not found:
        raise SmoothError(f"{path} holds no scales.")
    return found


def _tap_stats(absmax: np.ndarray, ema: np.ndarray, calls: int) -> TapStats:
    unknown = np.full_like(absmax, np.nan)
    return TapStats(
        tokens=calls,  # it saw at least as many
        sequences=0,
        absmax=absmax,
        clipped=absmax,
        ema=ema,
        mean_square=unknown,
        later_absmax=absmax,
        later_mean_square=unknown,
    )


def _compact(entry: dict[str, Any]) -> dict[str, Any]:
    """Turn an entry's lists into arrays. As Python floats, they could take many gigabytes."""
    for name in _VECTORS:
        if isinstance(entry.get(name), list):
            with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
                entry[name] = np.array(entry[name], np.float32)
    return entry


def _entries(
    path: Path, content: Mapping[str, Any], layout: Layout, needed: str
) -> Iterator[tuple[str, Tap, dict[str, Any]]]:
    taps = {unwrapped(key): tap for tap in layout.taps for key in angelslim_names(tap)}
    for key, entry in content.items():
        if not isinstance(entry, dict) or needed not in entry:
            raise SmoothError(f'{path} is not a file of AngelSlim\'s: {key} has no "{needed}".')
        if tap := taps.get(unwrapped(key)):
            yield key, tap, entry
        elif entry[needed] is not None:
            raise SmoothError(f"{path} belongs to another model: this one has nothing at {key}.")


def _vector(path: Path, key: str, entry: Mapping[str, Any], name: str, tap: Tap) -> np.ndarray:
    values = entry[name]
    if not isinstance(values, np.ndarray) or not (np.isfinite(values) & (values >= 0)).all():
        raise SmoothError(f"{path}: the {name} of {key} must be a list of finite magnitudes.")
    if values.shape != (tap.width,):
        raise SmoothError(
            f"{path} belongs to another model, or to one rank: the {name} of {key} has the shape "
            f"{values.shape}, and this model has {tap.width} channels there."
        )
    return values
