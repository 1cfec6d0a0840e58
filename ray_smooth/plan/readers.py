"""The most general block: any linear layers that read one activation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import Block, NoNorm, Part, fold_into
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.parts import Input, Linear, NoFold, Norm
from ray_smooth.plan.site import Group, Ties
from ray_smooth.plan.tensors import LayerTensors

_GROUPS: dict[str, Group] = {
    **dict.fromkeys(("vo", "delta_out", "mamba_out"), "attention"),
    **dict.fromkeys(("down", "relu_bridge"), "down"),
}


@dataclass(frozen=True, kw_only=True)
class Readers:
    """`linears` read one activation, which `source` scales. With `cross`, it is the encoder's.

    A server may fuse any of them, so an export treats them as one matrix.
    """

    applier: str = "fold"
    module: str | None = None  # names the site; by default the first of the `linears` does
    source: Linear | Norm | NoNorm
    linears: Sequence[Linear]
    ties: Ties | None = None
    power: float = 1.0
    cross: bool = False

    def expand(self, tensors: LayerTensors, blocks: Sequence[Block]) -> Iterator[Part]:
        if not self.linears:
            raise SmoothError(f"The applier {self.applier} needs at least one linear layer.")
        group = _GROUPS.get(self.applier, "norms")
        read = Input([self.linears], group, stream="source" if self.cross else None)
        yield read
        module = read.module if self.module is None else self.module
        # A source's output is meant to change, so the gate compares the other readers'.
        sources = {tensors.in_transformers(name) for name in _sources(blocks)}
        names = (linear.module for linear in self.linears if linear.quantized)
        outputs = [name for name in names if tensors.in_transformers(name) not in sources]
        if isinstance(self.source, NoNorm):
            yield NoFold(self.applier, module, self.source.reason, outputs)
        else:
            fold = fold_into(self.applier, module, self.source, read, outputs)
            yield replace(fold, ties=self.ties, power=self.power)


def _sources(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        if isinstance(source := getattr(block, "source", None), Linear):
            yield source.module
        elif isinstance(block, MoE) and block.latent:
            yield block.latent
