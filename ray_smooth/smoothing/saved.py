"""The saved statistics, as a task reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Tap
from ray_smooth.smoothing.activations import SearchData
from ray_smooth.stats.gradients import HEAD_FILE, Gradients
from ray_smooth.stats.rows import RowReader
from ray_smooth.stats.store import read_channels, read_manifest


@dataclass(frozen=True)
class SavedStats:
    """A stats/ folder, and the little that a task needs of its manifest, which lists every tap."""

    folder: Path
    row_chunks: Sequence[int] = ()
    ranks: int = 1
    expert_rows: bool = False
    rows_by_layer: bool = False
    gradient_share: float = 0.0  # of the calibration's tokens

    @classmethod
    def open(cls, folder: Path) -> Self:
        manifest = read_manifest(folder)
        rows = manifest.row_chunks, manifest.ranks, manifest.expert_rows, manifest.rows_by_layer
        return cls(folder, *rows, manifest.gradient_tokens / max(manifest.tokens, 1))

    @property
    def has_head_rows(self) -> bool:
        return (self.folder / HEAD_FILE).exists()

    def data(self, weights: Weights, taps: Mapping[str, Tap]) -> SearchData:
        """The weights, and the statistics of these taps. Without taps it reads no file."""
        stats = read_channels(self.folder, taps) if taps else {}
        for name, tap in taps.items():
            if name not in stats or stats[name].absmax.shape != (tap.width,):
                raise SmoothError(f"{self.folder} is damaged: it lacks {name}. Calibrate again.")
        rows = RowReader(
            self.folder, self.row_chunks, self.ranks, self.expert_rows, self.rows_by_layer
        )
        share, device = self.gradient_share, weights.device
        gradients = Gradients(self.folder, share == 1, device) if share else None
        return SearchData(taps, stats, rows.read, weights.read, device, gradients)
