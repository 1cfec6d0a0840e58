"""Glob patterns over module names."""

import fnmatch
import re

from ray_smooth.errors import nearest
from ray_smooth.plan.layout import Layout


class Patterns:
    """Matches the modules of one model. A pattern covers a module and everything under it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._compiled: dict[str, re.Pattern[str]] = {}

    def first(self, patterns: tuple[str, ...], modules: tuple[str, ...]) -> str | None:
        """The first of the patterns that covers any of the modules."""
        return next((p for p in patterns if any(self._covers(p, m) for m in modules)), None)

    def why_unmatched(self, pattern: str) -> str | None:
        """What to tell the user about a pattern that covers nothing."""
        if any(self._covers(pattern, module) for module in self._layout.modules):
            return None
        names = set()
        for module in self._layout.modules:
            parts = module.split(".")
            names |= {".".join(parts[:end]) for end in range(1, len(parts) + 1)}
        return f"the pattern {pattern!r} matches no module. Nearest: {nearest(pattern, names)}."

    def _covers(self, pattern: str, module: str) -> bool:
        if pattern not in self._compiled:
            either = f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}"
            self._compiled[pattern] = re.compile(either)
        spellings = [module]
        if module.startswith(self._layout.prefix):
            bare = module.removeprefix(self._layout.prefix)
            spellings += [bare, self._layout.base + bare]
        return any(map(self._compiled[pattern].match, spellings))
