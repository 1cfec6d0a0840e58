"""Plans, searches and checks first, and changes the module only when every layer has passed."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ray_smooth.checkpoint.fold import Folds, edits_by_tensor, fold
from ray_smooth.checkpoint.weights import all_finite, require_finite
from ray_smooth.errors import GateError, SmoothError
from ray_smooth.export.schemes import site_schemes
from ray_smooth.gate import layer as gate
from ray_smooth.in_memory.observe import Batch, Call, evaluating, observe
from ray_smooth.in_memory.recognize import layout_of
from ray_smooth.plan.policy import make_plan
from ray_smooth.plan.site import Layer
from ray_smooth.plan.stacked import unstack
from ray_smooth.settings.rules import SmoothQuantConfig
from ray_smooth.settings.schema import compose
from ray_smooth.smoothing.activations import SearchData, taps_read
from ray_smooth.smoothing.choose import search_sites
from ray_smooth.stats.recorder import FIRST_ROWS, Sampling

_SETTINGS = ("quant", "search", "smooth", "seed", "calibrate.rows", "calibrate.expert_rows")


def smooth_module(
    module: nn.Module,
    batches: Iterable[Batch],
    config: SmoothQuantConfig | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Tensor]:
    """Smooth a torch module in place, and return the scales by site. On failure it is unchanged.

    A batch is a tensor of token ids or a dict of the module's keyword arguments. `settings` takes
    the command line's `quant`, `search`, `seed`, `calibrate.rows` and `.expert_rows` keys.
    """
    for key in settings or {}:
        if key not in _SETTINGS and key.partition(".")[0] not in _SETTINGS:
            raise SmoothError(
                f"smooth_module has no setting {key}. It takes {', '.join(_SETTINGS)}."
            )
    options = compose(settings or {}, config)
    if options.search.use_ema:
        raise SmoothError(
            "smooth_module has no chunks to average over, so leave search.use_ema off."
        )
    if setting := options.quant.chooses_bits:
        raise SmoothError(f"smooth_module quantizes nothing, so {setting} needs smooth().")
    layout = layout_of(module, options.smooth.architecture)
    kv_cache = options.quant.kv_cache is not None
    plan = make_plan(layout, options.smooth, groups=options.calibrate.groups, kv_cache=kv_cache)
    tensors = _tensors(module, "", layout.stacked)
    layers = plan.by_layer()
    edits = {
        layer: edits_by_tensor(planned.site for planned in applied)
        for layer, applied in layers.items()
    }
    _check_tensors(tensors, [name for some in edits.values() for name in some])

    taps = taps_read([one.site for one in plan.applied], {tap.name: tap for tap in plan.taps})
    rows = options.calibrate
    sampling = Sampling(FIRST_ROWS, rows.sampled_rows, options.seed, expert_rows=rows.expert_rows)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    schemes = site_schemes(layout, options.quant, [one.site for one in plan.applied])
    scales: dict[str, Tensor] = {}
    with evaluating(module), torch.no_grad():
        seen = observe(module, batches, list(taps.values()), layers, sampling)
        for layer, applied in layers.items():
            device = tensors[next(iter(edits[layer]))].device
            data = SearchData(taps, seen.stats, seen.rows, tensors.__getitem__, device)
            for result in search_sites(applied, data, shapes, options.search, schemes):
                scales[result.site] = torch.from_numpy(result.scale)
            folds = Folds([planned.site for planned in applied], scales)
            original = module.get_submodule(layer.name)
            _check_layer(original, layer, layout.stacked, seen.calls[layer], folds)
        for some in edits.values():
            for name, changes in some.items():
                tensors[name].copy_(fold(tensors[name], changes, scales))
    return scales


def _tensors(module: nn.Module, name: str, stacked: Collection[str]) -> dict[str, Tensor]:
    """The parameters by name, with a view of each expert in the stacked ones."""
    named = module.named_parameters(name, remove_duplicate=False)
    return unstack({key: tensor.detach() for key, tensor in named}, stacked, torch.unbind)


def _check_tensors(tensors: Mapping[str, Tensor], changed: Sequence[str]) -> None:
    users = Counter(tensor.data_ptr() for tensor in tensors.values())
    for name in changed:
        if tensors[name].is_meta or not tensors[name].is_floating_point():
            raise SmoothError(
                f"{name} is offloaded or quantized. Load the plain model, or use smooth()."
            )
        if users[tensors[name].data_ptr()] > 1:
            raise SmoothError(
                f"{name} is shared with another module, which a fold would break. Exclude it."
            )
    for name, tensor in tensors.items():
        if not tensor.is_meta:
            require_finite(name, tensor)


def _check_layer(
    original: nn.Module, layer: Layer, stacked: Collection[str], call: Call, folds: Folds
) -> None:
    stored = _tensors(original, layer.name, stacked)
    for name in folds.edits:
        if not all_finite(folds.apply(name, stored[name]).to(stored[name].dtype)):
            raise GateError(f"The gate failed: the smoothed {name} holds a NaN or an infinity.")

    def run(applied: Folds, dtype: torch.dtype) -> gate.Outputs:
        twin = copy.deepcopy(original).to(dtype)
        if layer.experts and not layer.experts.weighs_input:  # the grouped kernel takes no float64
            experts: Any = twin.get_submodule(layer.experts.module)
            experts.config._experts_implementation = "eager"
        tensors = _tensors(twin, layer.name, stacked)
        for name in applied.edits:
            tensors[name].copy_(applied.apply(name, stored[name], dtype))
        args, kwargs = tree_map_only(
            Tensor, lambda x: x.to(dtype, copy=True) if x.is_floating_point() else x, call
        )
        return gate.observe(twin, layer, lambda: twin(*args, **kwargs))

    gate.check(layer.name, run, folds, {stored[name].dtype for name in folds.edits}, stress=True)
