"""Plans a rotation: which axis of which tensor turns, and which norms' weights it absorbs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import Architecture
from ray_smooth.plan.configs import has_hyper_connections, language_config
from ray_smooth.plan.layout import Layout, blocks_of, wire
from ray_smooth.plan.names import is_buffer, layer_of, stacks_of
from ray_smooth.plan.outer import predictor_layers
from ray_smooth.plan.parts import Branch, Norm
from ray_smooth.plan.residual import Predictors, Residual
from ray_smooth.plan.site import Layer, Span
from ray_smooth.plan.stacked import Shapes
from ray_smooth.plan.tensors import DISAGREES, LayerTensors


@dataclass(frozen=True)
class Gain:
    """What a norm multiplies by: `offset + tensor`."""

    tensor: str
    offset: float
    relative: bool = False  # another norm follows, so only its channels' proportions count


@dataclass(frozen=True)
class Turn:
    """Along one axis of a tensor, each run x of `size` channels in `span` becomes (x ∘ gains) R."""

    axis: int
    span: Span
    size: int
    gains: tuple[Gain, ...] = ()


@dataclass(frozen=True)
class Rotation:
    """Tensors are named as in the rotated checkpoint, with each stacked expert apart."""

    layers: tuple[Layer, ...]  # the model's, and then any that predict further tokens
    predicts: bool  # whether it has those
    turns: Mapping[str, tuple[Turn, ...]]
    absorbed: Mapping[str, Gain]  # by tensor: the norms that then multiply by 1
    untied: Mapping[str, str]  # a tensor that the source lacks, and the one that stood for it
    ends: tuple[str, str, str]  # the embedding, the last norm and the head
    last_norm: str  # its module in the base model
    joins: frozenset[str]  # the predictors' tensors that are no part of a usual layer

    @property
    def stacked(self) -> frozenset[str]:
        return frozenset(n for layer in self.layers if layer.experts for n in layer.experts.stacked)

    def only(self, names: Iterable[str]) -> Self:
        """What it takes to make these tensors."""
        names = list(names)
        return replace(
            self,
            layers=(),
            turns={name: self.turns[name] for name in names if name in self.turns},
            absorbed={name: self.absorbed[name] for name in names if name in self.absorbed},
        )


def plan_rotation(
    architecture: Architecture, config: Any, layout: Layout, shapes: Shapes, generates: bool
) -> Rotation:
    """Raises with the reason unless the rotation keeps the model's logits."""
    residual = architecture.residual
    if language_config(config) is not config:
        raise _inexact("its other towers write into the residual stream, and are not rotated")
    if has_hyper_connections(config):
        raise _inexact("it has hyper-connections, which mix several residual streams")
    if isinstance(residual, str):
        raise _inexact(residual)
    if not generates:
        raise _inexact("its outputs are hidden states, which a rotation changes")
    return _Planner(architecture, residual, config, layout, shapes).rotation()


def _inexact(reason: str) -> SmoothError:
    return SmoothError(f"This model cannot be rotated exactly: {reason}. Remove rotate=true.")


class _Planner:
    def __init__(
        self,
        architecture: Architecture,
        residual: Residual,
        config: Any,
        layout: Layout,
        shapes: Shapes,
    ) -> None:
        (self._stack,), self._residual = architecture.stacks, residual
        self._config, self._layout, self._shapes = config, layout, shapes
        self._width: int = config.hidden_size
        self._turns: dict[str, list[Turn]] = {}
        self._absorbed: dict[str, Gain] = {}
        self._joins: set[str] = set()

    def rotation(self) -> Rotation:
        residual, prefix, shapes = self._residual, self._layout.prefix, self._shapes
        embedding, head = f"{prefix}{residual.embedding}.weight", f"{residual.head}.weight"
        last = self._absorb(prefix, residual.norm)
        self._turn(embedding, -1)
        self._turn(head, -1, last)
        layers = [self._layer(layer.name, layer.index) for layer in self._layout.layers]
        predictors = self._predictors(residual.predictors, last) if residual.predictors else []
        rotation = Rotation(
            layers=(*layers, *predictors),
            predicts=bool(predictors),
            turns={name: tuple(turns) for name, turns in self._turns.items()},
            absorbed=self._absorbed,
            untied={n: old for n, old in ((head, embedding), (embedding, head)) if n not in shapes},
            ends=(embedding, last.tensor, head),
            last_norm=residual.norm.module,
            joins=frozenset(self._joins),
        )
        self._refuse_others(rotation)
        return rotation

    def _layer(self, name: str, index: int) -> Layer:
        blocks = blocks_of(self._stack, self._config, index, name)
        wiring = wire(self._stack, index, name, blocks, self._shapes, None)
        for branch in wiring.branches:
            self._branch(branch, wiring.tensors)
        return wiring.layer

    def _branch(self, branch: Branch, tensors: LayerTensors) -> None:
        gain = self._absorb(f"{tensors.layer}.", branch.norm)
        for columns in tensors.columns(branch.readers):
            assert columns.axis
            self._turn(columns.tensor, columns.axis, gain)
        outputs = [(writer, self._width) for writer in branch.writers]
        if branch.values:
            outputs.append((branch.values, branch.head_dim))
            for columns in tensors.columns(branch.writers):
                assert columns.axis
                self._add(columns.tensor, Turn(columns.axis, columns.span, branch.head_dim))
        for linear, size in outputs:
            rows = tensors.rows(linear)
            assert rows.axis
            self._add(rows.tensor, Turn(rows.axis, rows.span, size))
            if bias := tensors.bias(linear):
                self._add(bias, Turn(-1, rows.span, size))

    def _predictors(self, declared: Predictors, last: Gain) -> list[Layer]:
        """The model's output reaches them through its last norm, whose weights have left it."""
        depth, owner, layers = len(self._layout.layers), declared.owner, []
        names = predictor_layers(self._layout, declared, self._shapes)
        for name in names:
            layers.append(self._layer(name, depth - 1))
        for prefix in dict.fromkeys(f"{owner or name}." for name in names):
            known, width = {*self._turns, *self._absorbed}, self._width
            join = self._stored(f"{prefix}{declared.join}.weight", (width, 2 * width))
            self._turn(join, -1, self._absorb(prefix, declared.embedding_norm))
            gains = self._absorb(prefix, declared.hidden_norm), replace(last, relative=True)
            self._add(join, Turn(-1, Span(width, width), width, gains))
            self._turn(join, -2)
            own = self._absorb(prefix, declared.last_norm)
            for module, absorbs in ((declared.embedding, ()), (declared.head, (own,))):
                if (table := f"{prefix}{module}.weight") in self._shapes:
                    self._turn(table, -1, *absorbs)
            self._joins |= {*self._turns, *self._absorbed} - known
        return layers

    def _absorb(self, prefix: str, norm: Norm) -> Gain:
        name = self._stored(f"{prefix}{norm.module}.weight", (self._width,))
        return self._absorbed.setdefault(name, Gain(name, norm.offset))

    def _stored(self, name: str, shape: tuple[int, ...]) -> str:
        if name not in self._shapes:
            raise _inexact(f"it lacks {name}, which its family declares")
        if self._shapes[name] != shape:
            raise SmoothError(
                f"{name} has the shape {self._shapes[name]}, not {shape}. {DISAGREES}"
            )
        return name

    def _turn(self, name: str, axis: int, *gains: Gain) -> None:
        """Turn an axis that runs along the residual stream."""
        self._add(name, Turn(axis, Span(0, self._width), self._width, gains))

    def _add(self, name: str, turn: Turn) -> None:
        self._turns.setdefault(name, []).append(turn)

    def _refuse_others(self, rotation: Rotation) -> None:
        """The gate runs the layers and the ends. Any other tensor might touch the stream unseen."""
        stacks, layers = stacks_of(rotation.layers), {layer.name for layer in rotation.layers}
        for name in self._shapes:
            known = name in rotation.turns or name in rotation.absorbed or is_buffer(name)
            if not known and layer_of(name, stacks) not in layers:
                raise _inexact(f"its family does not say what {name} does")
