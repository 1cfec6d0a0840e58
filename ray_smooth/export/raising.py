"""Orders the ways to give a unit more bits, by the loss that each removes for its bytes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ray_smooth.export.schemes import scheme_of
from ray_smooth.export.selection import Selection
from ray_smooth.export.size import stored_bytes
from ray_smooth.plan.experts import must_stay_quantized
from ray_smooth.plan.stacked import Shapes
from ray_smooth.settings.schema import Quant, read_preset

# It needs no ranges, and every GPU runs it: those before Ada with unrounded activations.
EIGHT_BITS = "fp8_dynamic"

Raised = Mapping[str, str | None]  # by unit: its new preset, or None for unquantized


@dataclass(frozen=True)
class Raise:
    unit: str
    preset: str | None
    gain_per_byte: float


def apply(selection: Selection, quant: Quant, raised: Raised) -> Selection:
    schemes = {None: None, EIGHT_BITS: scheme_of(quant, read_preset(EIGHT_BITS))}
    return selection.with_raised({unit: schemes[preset] for unit, preset in raised.items()})


def to_eight_bits(selection: Selection) -> Raised:
    """All the units that have fewer, and that the servers take in FP8."""
    inner = (p for p in selection.projections if not p.outer and not p.absorbed)
    narrow = (p for p in inner if selection.is_coarse(p) and not p.is_biased_expert)
    return {projection.unit: EIGHT_BITS for projection in narrow}


def in_order(
    selection: Selection,
    quant: Quant,
    shapes: Shapes,
    losses: Mapping[str, float],
    losses_at_8: Mapping[str, float],
) -> list[Raise]:
    """The best buy comes first. `losses_at_8` has each unit's loss after `to_eight_bits`."""
    narrow = to_eight_bits(selection)
    at_8 = apply(selection, quant, narrow)
    at_16 = apply(selection, quant, dict.fromkeys(selection.units))
    found = []
    for unit, own in selection.units.items():
        now, size_8, size_16 = (stored_bytes(one, own, shapes) for one in (selection, at_8, at_16))
        loss, steps = losses[unit], []
        # Well rounded 4-bit weights can lose less than FP8 weights and activations do.
        if unit in narrow and losses_at_8[unit] <= max(loss, 0):
            left = max(losses_at_8[unit], 0)
            first = Raise(unit, EIGHT_BITS, (loss - left) / (size_8 - now))
            # Where 16 bits buy more for each byte than 8 do, the unit goes there at once.
            if (
                first.gain_per_byte >= loss / (size_16 - now)
                or loss <= 0
                or must_stay_quantized(own[0])
            ):
                steps, loss, now = [first], left, size_8
        if not must_stay_quantized(own[0]):
            gain = loss / (size_16 - now)
            steps.append(Raise(unit, None, min([gain, *(one.gain_per_byte for one in steps)])))
        found += steps
    found.sort(key=lambda one: -one.gain_per_byte)
    # An export needs something that is quantized.
    return found if apply(selection, quant, taken(found)).projections else found[:-1]


def taken(raises: Iterable[Raise]) -> Raised:
    return {one.unit: one.preset for one in raises}
