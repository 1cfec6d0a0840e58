"""What a plan will take, in bytes."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

from ray_smooth.plan.configs import has_delta_nets, has_latent, has_mamba, head_dim, layer_configs
from ray_smooth.plan.experts import expert_of, group_elements, is_held_whole
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.names import layer_of, numbered, stacks_of
from ray_smooth.plan.policy import Plan, PlannedSite
from ray_smooth.plan.site import Layer, Projection
from ray_smooth.plan.stacked import Shapes
from ray_smooth.settings.schema import SEARCH_ROWS
from ray_smooth.utils.grouping import lists_by_key

LIBRARIES = 1 << 30  # what torch and transformers take in each process
ATTRIBUTED_TOKENS = 4096  # in one task of the sensitivity
LOGITS_BLOCK = 1 << 23  # the evaluation compares this many logits at a time
SAMPLED_SINK_ROWS = 4096  # of the experts that read one norm
BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}  # in one forward pass of the transformers engine
HELD_SHARE = 0.4  # of a GPU may hold stored tensors. The rest is for decoding and computing
PARCEL_TOKENS = 16384  # of the held-out text pass from worker to worker together
ROUNDED_ELEMENTS = 1 << 28  # the round stage takes a layer's experts in batches of about this size
STACKED_VALUES = {
    "cpu": 1 << 27,
    "cuda": 1 << 30,
}  # of the matrices and the H that GPTQ takes together
SEARCHED_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 29}  # at once. A CPU does best within its cache

_WIDEST_COVARIANCE, _MOST_WIDENING = 8192, 3
_WEIGHTS_SHARE = 0.7  # of a device's memory, at most
_ROOMY_BYTES, _ROOMY_BATCHES = 75e9, 6


def is_roomy(device: str, memory: float) -> bool:
    """Whether it is a GPU that is known to have the memory for many experts at once."""
    return device != "cpu" and _ROOMY_BYTES <= memory < math.inf


def rounded_elements(roomy: bool) -> int:
    return ROUNDED_ELEMENTS * (_ROOMY_BATCHES if roomy else 1)


def default_rows(hidden_size: int, coarse: Collection[bool]) -> int:
    """The rows to sample from each tap. `coarse` has an entry for each module that takes GPTQ."""
    per_channel = 4 if any(coarse) else 2  # a collector holds its share of them on its GPU
    return max(per_channel * min(hidden_size, 4096), 4096) if coarse else SEARCH_ROWS


def keeps_covariance(outputs: int, inputs: int) -> bool:
    """Whether all of G is kept for a tap's readers, and not only its diagonal.

    Those with far more outputs than inputs are a gate and an up, whose outputs hardly go together.
    """
    return outputs <= min(_WIDEST_COVARIANCE, _MOST_WIDENING * inputs)


def covariance_values(layout: Layout, shapes: Shapes) -> int:
    """Of each G that the backward walk keeps. A layer's experts share one."""
    dense = lists_by_key((p.tap, p.shape(shapes)) for p in layout.projections if p.expert is None)
    sizes = [(sum(outputs for outputs, _ in own), own[0][1]) for own in dense.values()]
    downs = {p.layer: p.shape(shapes)[0] for p in layout.projections if p.expert is not None}
    sizes += [(outputs, outputs) for outputs in downs.values()]
    return sum(outputs**2 for outputs, inputs in sizes if keeps_covariance(outputs, inputs))


def layer_inputs_size(layout: Layout, shapes: Shapes, hidden: int, tokens: int) -> int:
    """What waits on disk for the way back: each layer's input, and that of its experts' downs."""
    routed = {tap.name for tap in layout.taps if tap.expert is not None}
    downs = sum(p.shape(shapes)[1] * p.share for p in layout.projections if p.tap in routed)
    return 2 * round(tokens * (hidden * len(layout.layers) + downs))


def gradients_size(layout: Layout, shapes: Shapes, tokens: int) -> int:
    """The rows of every tap that a linear layer reads, and each G, in 16 bits."""
    routed = {tap.name for tap in layout.taps if tap.expert is not None}
    widths = {
        p.tap: p.shape(shapes)[1] * (p.share if p.tap in routed else 1) for p in layout.projections
    }
    return 2 * (round(tokens * sum(widths.values())) + covariance_values(layout, shapes))


def elements(applied: Sequence[PlannedSite], shapes: Shapes) -> int:
    tensors = {part.tensor for planned in applied for part in planned.site.slices}
    return sum(math.prod(shapes[name]) for name in tensors)


def searcher_memory(plan: Plan, shapes: Shapes, device: str) -> int:
    """The largest site or batch of sites, in the six float32 copies that judging them takes."""

    def held(planned: PlannedSite) -> int:
        if planned.site.kind == "experts":
            return 2 * SAMPLED_SINK_ROWS * planned.site.sinks[0].span.width
        return elements([planned], shapes)

    sizes = list(map(held, plan.applied))
    return 24 * max(*sizes, min(SEARCHED_ELEMENTS[device], sum(sizes)), 0)


def rounder_memory(rounded: Sequence[Projection], shapes: Shapes, rows: int, roomy: bool) -> int:
    """The largest matrices that read one tap, with that tap's rows and its H, in float32."""
    values: Counter[tuple[str, int | None]] = Counter()
    widths = {}
    for projection in rounded:
        outputs, inputs = projection.shape(shapes)
        key = projection.tap, projection.expert
        values[key] += outputs * inputs
        widths[key] = inputs

    experts = len({expert for _, expert in values})
    first = next((p for p in rounded if p.expert is not None), None)
    own = (p for p in rounded if first and (p.layer, p.expert) == (first.layer, first.expert))
    batch = max(rounded_elements(roomy) // max(sum(math.prod(p.shape(shapes)) for p in own), 1), 1)

    def held(key: tuple[str, int | None]) -> int:
        count = 1 if key[1] is None else min(batch, experts)
        weights, h = count * values[key], widths[key] ** 2
        return max(2 * weights + 3 * h + 4 * rows * widths[key], 7 * weights + 2 * h)

    stacked = min(STACKED_VALUES["cpu"], 4 * sum(map(held, islice(values, 16))))
    return 4 * max(stacked, *map(held, values), 0)


def layer_elements(layers: Iterable[Layer], shapes: Shapes) -> dict[Layer, tuple[int, int]]:
    """Each layer's values outside its experts, and in them."""
    by_name = {layer.name: layer for layer in layers}
    counts = {layer: [0, 0] for layer in by_name.values()}
    for name, shape in shapes.items():
        for above in numbered(name):
            if layer := by_name.get(above):
                routed = expert_of(name, layer.experts) is not None
                counts[layer][routed] += math.prod(shape)
    return {layer: (own, routed) for layer, (own, routed) in counts.items()}


def converter_memory(layout: Layout, shapes: Shapes, roomy: bool) -> int:
    """The gate holds the largest layer as stored and in float32, with room for one more copy.

    The whole-model check shares its walk, and holds the tensors around the layers.
    """
    layers = layer_elements(layout.layers, shapes).values()
    largest = max(own + min(routed, 2 * group_elements(roomy)) for own, routed in layers)
    return 12 * largest + 6 * _around(layout, shapes)


def _around(layout: Layout, shapes: Shapes) -> int:
    """The values outside the layers. A layer that the config does not count is never loaded."""
    stacks = stacks_of(layout.layers)
    return sum(math.prod(shape) for name, shape in shapes.items() if not layer_of(name, stacks))


def evaluator_memory(
    layout: Layout,
    shapes: Shapes,
    config: Any,
    lengths: Sequence[int],
    checked: int,
    eager: bool,
    models: int,
    roomy: bool,
) -> int:
    """The peak of a worker that evaluates sequences of these `lengths`, and checks some tokens.

    `eager` says that attention holds its logits, as a fused kernel does not. It reads two `models`
    when it checks a rotated one against the original.
    """
    layers = layer_elements(layout.layers, shapes).values()
    around = _around(layout, shapes)
    group = (2 if roomy else 4) * group_elements(roomy)
    held = [own + (routed if is_held_whole(routed) else group) for own, routed in layers]
    # In float32, and as stored. A layer is also held as read and restacked.
    weights = models * 6 * around + (8 + 2 * models) * max(held)
    longest = max([*lengths, checked])
    activations = (
        12 * longest * _layer_outputs(layout, shapes)
    )  # each is rounded in two more copies
    if eager:
        activations += 12 * getattr(config, "num_attention_heads", 0) * longest**2
    states = 4 * config.hidden_size * sum(lengths)  # a layer has two sets, the comparison three
    logits = 20 * min(LOGITS_BLOCK, max(lengths, default=0) * config.vocab_size)
    checked_logits = 16 * checked * config.vocab_size
    return int(weights + max(2 * states + max(activations, checked_logits), 3 * states + logits))


def backward_memory(layout: Layout, shapes: Shapes, tokens: int, scores: int, roomy: bool) -> int:
    """A layer and the model's ends in float32, the graph of a batch of `tokens`, and each G.

    `scores` counts the attention logits that are held for each token.
    """
    layers = layer_elements(layout.layers, shapes).values()
    group = 2 * group_elements(roomy)
    held = max(own + (routed if is_held_whole(routed) else group) for own, routed in layers)
    covariances = covariance_values(layout, shapes) // len(layout.layers)
    graph = tokens * (8 * _layer_outputs(layout, shapes) + 4 * scores)
    return 4 * (_around(layout, shapes) + 2 * held + graph + 2 * covariances + 5 * LOGITS_BLOCK)


def attribution_memory(layout: Layout, config: Any, longest: int) -> int:
    """What the sensitivity holds beside two evaluators' worth: the input of every layer."""
    return int(4 * config.hidden_size * max(longest, ATTRIBUTED_TOKENS) * len(layout.layers))


def _layer_outputs(layout: Layout, shapes: Shapes) -> int:
    """The most values that one layer's linear layers give for one token."""
    outputs: Counter[Layer] = Counter()
    for projection in layout.projections:
        outputs[projection.layer] += math.ceil(projection.share * projection.shape(shapes)[0])
    return max(outputs.values())


def step_memory(
    layout: Layout, shapes: Shapes, config: Any, tokens: int, dtype: str, ranks: int
) -> int:
    """One rank's activations in a step, with as much again for the hooks' copies."""
    values = _layer_outputs(layout, shapes) // ranks + 4 * config.hidden_size
    return int(2 * tokens * values * value_bytes(dtype))


def hooks_memory(plan: Plan, rows: int, expert_rows: int, dtype: str, ranks: int) -> int:
    """What one rank keeps of a chunk: five float32 vectors for each tap, and its sampled rows."""
    return sum(
        (20 + value_bytes(dtype) * (rows if tap.expert is None else expert_rows))
        * (tap.width * tap.replication(ranks) // ranks)
        for tap in plan.taps
    )


def rows_size(plan: Plan, rows: int, expert_rows: int, dtype: str) -> int:
    values = sum(tap.width * (rows if tap.expert is None else expert_rows) for tap in plan.taps)
    return values * value_bytes(dtype)


def engine_memory(shapes: Shapes, dtype: str, ranks: int) -> int:
    """The weights on one rank."""
    return sum(map(math.prod, shapes.values())) * value_bytes(dtype) // ranks


def fits_whole(shapes: Shapes, dtype: str, memory: float) -> bool:
    """Whether one device can calibrate with the whole model in its memory."""
    return engine_memory(shapes, dtype, 1) <= _WEIGHTS_SHARE * memory


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def kv_bytes(config: Any, dtype: str, ranks: int) -> int:
    """An upper bound on the KV cache that one token takes on one rank."""
    values = 0
    for own in layer_configs(config):
        heads = getattr(own, "num_key_value_heads", None) or own.num_attention_heads
        values = max(values, 2 * math.ceil(heads / ranks) * head_dim(own))
    if has_latent(config):  # each rank holds the whole latent, and any indexer's keys
        values = (
            config.kv_lora_rank + config.qk_rope_head_dim + getattr(config, "index_head_dim", 0)
        )
    return int(config.num_hidden_layers * values * value_bytes(dtype))


def state_bytes(config: Any, ranks: int) -> int:
    """What one sequence's recurrent states take on one rank, in float32.

    vLLM gives all layers pages of one size, so each attention layer counts as a recurrent one.
    """
    if has_mamba(config):
        values, size = config.mamba_num_heads * config.mamba_head_dim, config.ssm_state_size
        keys, kernel = config.n_groups * size, config.conv_kernel
    elif has_delta_nets(config):
        values = config.linear_num_value_heads * config.linear_value_head_dim
        size, kernel = config.linear_key_head_dim, config.linear_conv_kernel_dim
        keys = config.linear_num_key_heads * size
    else:
        return 0
    state = values * size + (2 * keys + values) * kernel
    return int(4 * config.num_hidden_layers * state // ranks)
