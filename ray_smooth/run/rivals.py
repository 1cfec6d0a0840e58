"""The other quantized forms of the model that `evaluate.compare` names."""

from dataclasses import dataclass

from ray_smooth.checkpoint.source import Source, find_source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.errors import SmoothError
from ray_smooth.export.declared import declared_selection
from ray_smooth.export.selection import Selection
from ray_smooth.modeling.fit import check_fit
from ray_smooth.modeling.loading import load_config
from ray_smooth.plan.blocks import Architecture
from ray_smooth.plan.configs import language_config
from ray_smooth.plan.layout import Layout, lay_out
from ray_smooth.plan.outer import with_outer
from ray_smooth.plan.stacked import Shapes
from ray_smooth.settings.schema import Settings


@dataclass(frozen=True)
class Rival:
    name: str  # as the user gave it
    source: Source
    layout: Layout
    selection: Selection  # the modules whose inputs it rounds


def find_rival(
    name: str, settings: Settings, architecture: Architecture, original: Layout, shapes: Shapes
) -> Rival:
    """It reads only the headers. Raises unless the model has the `original`'s layers."""
    try:
        source = find_source(name, settings.trust_remote_code)
        source.check_config()
        config, headers = load_config(source.folder, source.trusted), Weights.headers(source)
        headers.refuse_quantized()
        layout = lay_out(architecture, language_config(config), headers.shapes)
        layout = with_outer(layout, architecture, config, headers.shapes)
        entries = headers.shards.unstack(layout.stacked).entries
        own = {tensor: entry.shape for tensor, entry in entries.items()}
        if _sizes(layout, own) != _sizes(original, shapes) or any(
            shapes.get(p.tensor, own[p.tensor]) != own[p.tensor] for p in layout.outer if p.is_end
        ):
            raise SmoothError("its tensors have other shapes, so it is another model")
        check_fit(config, layout.layers, own, head=True)
        quantization = source.quantization() or {"quant_method": "compressed-tensors"}
        return Rival(name, source, layout, declared_selection(quantization, layout, entries))
    except SmoothError as error:
        cause = str(error).replace(" Smooth the original model.", "").removeprefix("model=")
        raise SmoothError(f"evaluate.compare cannot take {name}: {cause.rstrip('.')}.") from None


def _sizes(layout: Layout, shapes: Shapes) -> list[tuple[int, int]]:
    return sorted(projection.shape(shapes) for projection in layout.projections)
