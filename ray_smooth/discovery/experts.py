"""Recognises transformers' fused experts, and how the checkpoint stores them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ray_smooth.discovery.specimen import EXPERTS, Specimen
from ray_smooth.discovery.trace import Call
from ray_smooth.modeling.experts import run_experts
from ray_smooth.plan.blocks import NoNorm
from ray_smooth.plan.mixtures import MoE


@dataclass(frozen=True)
class Mixture:
    experts: Call
    router: Call
    block: MoE  # without its norm and other readers, and with the specimen's few experts
    renames: dict[str, str]


def find_mixture(calls: Sequence[Call], specimen: Specimen) -> Mixture | None:
    """None if the layer has no experts, or has them in a form that calibration cannot look into."""
    found = [call for call in calls if _is_fused(call.module)]
    if len(found) != 1 or len(found[0].args) not in (1, 3):
        return None
    experts = found[0]
    if len(experts.args) == 3 and not _runs_as_ours(experts):
        return None
    before = calls[: [call.name for call in calls].index(experts.name)]
    routers = [call for call in before if call.is_matrix and call.outputs == EXPERTS]
    if not routers or len(stored := specimen.stored_as(routers[-1].module)) != 1:
        return None
    gated = hasattr(experts.module, "gate_up_proj")
    firsts_EOI = experts.module.gate_up_proj if gated else experts.module.up_proj
    tensors = [*specimen.first_expert(firsts_EOI), *specimen.first_expert(experts.module.down_proj)]
    if len(tensors) < 2:
        return None
    size = firsts_EOI[0].numel() // experts.input.shape[-1] // (1 + gated)
    block = MoE(
        module="",
        norm=NoNorm(""),
        router=stored[0].module,
        count=EXPERTS,
        active=1,
        size=size,
        interleaved=gated and _interleaves(experts.module, size),
        activation=None if gated else _activation(experts.module),
        weighs_input=len(experts.args) == 1,
    )
    block = _with_storage(block, tensors, gated)
    renames = {
        f"{block.module}.experts".removeprefix("."): experts.name,
        block.router: routers[-1].name,
        block.module: experts.name.rpartition(".")[0],
    }
    return Mixture(experts, routers[-1], block, renames)


def _is_fused(module: Any) -> bool:
    shapes = {name: x.dim() for name, x in module.named_parameters(recurse=False)}
    return shapes.get("down_proj") == 3 and 3 in (shapes.get("gate_up_proj"), shapes.get("up_proj"))


@torch.no_grad()
def _runs_as_ours(experts: Call) -> bool:
    """Whether the forward pass that calibration puts in place of theirs gives the same."""
    try:
        ours = run_experts(experts.module, lambda _: None, *experts.args)
        return torch.allclose(ours, experts.output, rtol=1e-3, atol=1e-4)
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return False


def _with_storage(block: MoE, tensors: Sequence[str], gated: bool) -> MoE:
    module, one_by_one, _ = f".{tensors[0]}".partition(".experts.0.")
    if one_by_one:
        names = tuple(name.split(".")[-2] for name in tensors)
        return replace(block, module=module.removeprefix("."), names=names)
    block = replace(block, names=block.names[not gated :])
    module, usual, name = f".{tensors[0]}".partition(".experts.")
    if usual and name in ("gate_up_proj", "up_proj"):
        return replace(block, module=module.removeprefix("."))
    module = tensors[0].partition(".")[0]
    stacked = tuple(name.removeprefix(f"{module}.") for name in tensors)
    return replace(block, module=module, stacked=stacked)


def _interleaves(experts: Any, size: int) -> bool:
    """Whether the first channel's up lies right after its gate."""
    if not hasattr(experts, "_apply_gate"):
        return False
    both_1O = torch.ones(1, 2 * size)
    moved_1O = both_1O.index_fill(1, torch.tensor(1), 0.5)
    return bool(experts._apply_gate(both_1O)[0, 0] != experts._apply_gate(moved_1O)[0, 0])


def _activation(experts: Any) -> str:
    x = torch.linspace(-4, 4, 9)
    known = {"relu": x.relu(), "relu2": x.relu().square()}
    names = (name for name, y in known.items() if torch.equal(experts.act_fn(x), y))
    return next(names, type(experts.act_fn).__name__)
