"""What the backward walk stores for a layer: rows with their tokens' weights, and each G.

g is the gradient at a linear layer's output, and G = Σ g gᵀ. docs/rounding.md has the method.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.plan.site import Layer, Projection, Slice, Tap
from ray_smooth.stats.rows import MappedFiles, Sample

HEAD_FILE, HEAD_ROWS = "gradients/head.safetensors", "rows"


@dataclass(frozen=True)
class Weighed(Sample):
    """Rows with how much each one's errors count. The later weights have a mean of 1."""

    first_R: Tensor
    later_R: Tensor


def gradients_file(layer: Layer) -> str:
    return f"gradients/{layer.stack}.{layer.index}.safetensors"


def row_tensors(name: str, samples: Sequence[Weighed]) -> dict[str, Tensor]:
    """The rows of a tap, or those of each of a layer's experts."""
    counts = [[len(one.first_R) for one in samples], [len(one.later_R) for one in samples]]
    keys = {"first": "first_RC", "later": "later_RC", "first_weights": "first_R"}
    keys["later_weights"] = "later_R"
    joined = {key: torch.cat([getattr(one, own) for one in samples]) for key, own in keys.items()}
    return {f"{name}/{key}": x for key, x in (joined | {"counts": torch.tensor(counts)}).items()}


class Gradients:
    """Reads those files. It keeps them open, so make one for each task."""

    def __init__(self, folder: Path, cover_all: bool, device: torch.device) -> None:
        """`cover_all` says whether they are of the whole calibration text."""
        self._folder, self._files = folder, MappedFiles()
        self.cover_all, self._device = cover_all, device

    def rows(self, tap: Tap) -> Weighed | None:
        """In random order. None for a tap that no quantizable layer reads."""
        name, number = tap.name, 0
        if tap.layer.experts and tap.expert is not None:
            name, number = tap.layer.experts.name, tap.expert
        if (counts_KE := self._find(tap.layer, f"{name}/counts")) is None:
            return None
        first, later = (slice(sum(n[:-1]), sum(n)) for n in counts_KE[:, : number + 1].tolist())
        parts = {"first": first, "later": later, "first_weights": first, "later_weights": later}
        path = self._folder / gradients_file(tap.layer)
        found = (self._files.finite(path, f"{name}/{key}", own) for key, own in parts.items())
        return Weighed(*(x.to(self._device).float() for x in found))

    def head_rows(self) -> Tensor | None:
        """The head's inputs, which no tap observes."""
        path = self._folder / HEAD_FILE
        return (
            self._files.finite(path, HEAD_ROWS).to(self._device).float() if path.exists() else None
        )

    def input_costs(self, tap: Tap, folds: Folds) -> Tensor | None:
        """What noise in each of the tap's channels costs, once `folds` have scaled them."""
        if (found_C := self._find(tap.layer, f"{tap.name}/input_costs")) is None:
            return None
        return folds.shrink(tap.name, found_C.to(self._device), -2)

    def diagonal(self, layer: Layer, sink: Slice, routed: bool, folds: Folds) -> Tensor | None:
        """That of a matrix's G, once `folds` have scaled its outputs."""
        name = layer.experts.name if routed and layer.experts else sink.tensor
        if (found_O := self._find(layer, f"{name}/diagonal")) is None:
            return None
        found_O, axis = found_O.to(self._device), -1 if sink.axis == -2 else -2
        return found_O / folds.factors(sink.tensor, axis, torch.ones_like(found_O)).square()

    def covariance(self, readers: Sequence[Projection], folds: Folds) -> Tensor | None:
        """G for the rows of a tap's dense readers, or for any routed expert's down."""
        first = readers[0]
        name = first.unit if first.expert is not None else first.tap
        if (found_OO := self._find(first.layer, f"{name}/covariance")) is None:
            return None
        if first.expert is not None:
            return found_OO.to(self._device).float()
        spans = [self._find(first.layer, f"{p.tensor}/span") for p in readers]
        rows = [
            torch.arange(*span.tolist(), device=self._device) for span in spans if span is not None
        ]
        factors = [
            folds.factors(
                p.tensor, -1 if p.transposed else -2, torch.ones_like(own, dtype=torch.float32)
            )
            for p, own in zip(readers, rows, strict=True)
        ]
        rows_O, factor_O = torch.cat(rows), torch.cat(factors)
        return found_OO.to(self._device)[rows_O][:, rows_O] / factor_O / factor_O[:, None]

    def _find(self, layer: Layer, name: str) -> Tensor | None:
        path = self._folder / gradients_file(layer)
        return self._files.finite(path, name) if self._files.has(path, name) else None
