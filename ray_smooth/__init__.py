"""SmoothQuant as a Ray job. The names below are the whole public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from ray_smooth.errors import GateError, SmoothError
from ray_smooth.utils.version import VERSION

if TYPE_CHECKING:
    from ray_smooth.api import smooth
    from ray_smooth.in_memory.smoothing import smooth_module
    from ray_smooth.settings.rules import SmoothQuantConfig
    from ray_smooth.stats.store import load_stats

__version__ = VERSION
__all__ = ["GateError", "SmoothError", "SmoothQuantConfig", "load_stats", "smooth", "smooth_module"]

# Imported on first use, so that the command line and each actor load only what they need.
_HOMES = {
    "smooth": "api",
    "smooth_module": "in_memory.smoothing",
    "SmoothQuantConfig": "settings.rules",
    "load_stats": "stats.store",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
