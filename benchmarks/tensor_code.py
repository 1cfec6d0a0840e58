"""Times the hooks and the search on one device, on a random Llama. Needs no Ray."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from transformers import LlamaConfig, LlamaModel

from ray_smooth.checkpoint.source import find_source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import Chunk
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.transformers_engine import TransformersEngine
from ray_smooth.export.schemes import site_schemes
from ray_smooth.modeling.loading import quiet
from ray_smooth.plan.families import find_architecture
from ray_smooth.plan.layout import lay_out
from ray_smooth.plan.policy import make_plan
from ray_smooth.settings.schema import compose
from ray_smooth.smoothing.activations import SearchData
from ray_smooth.smoothing.choose import search_sites
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.recorder import FIRST_ROWS, Recorder, Sampling
from ray_smooth.stats.rows import Sample

SHAPES = {  # hidden size, MLP size, heads, KV heads, sequences, their length
    "135m": (576, 1536, 9, 3, 16, 512),
    "8b": (4096, 14336, 32, 8, 32, 2048),
}
LAYERS = 4


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median of three runs, after one to warm up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def measure(folder: Path, config: LlamaConfig, chunk: Chunk, device: torch.device) -> None:
    settings, weights = compose({}), Weights.open(find_source(str(folder)))
    layout = lay_out(find_architecture(config, None), config, weights.shapes)
    plan = make_plan(layout, settings.smooth, groups=settings.calibrate.groups, kv_cache=False)
    spec = EngineSpec(
        "transformers", folder, plan.taps, "model", "bfloat16", 1, 0, 0, {}, layout.layers
    )
    engine = TransformersEngine(spec, device)

    def collect(sampling: Sampling) -> Recorder:
        recorder = Recorder(plan.taps, 1, device, sampling, chunk.lengths)
        engine.run(chunk, recorder)
        return recorder

    hooked = seconds(lambda: collect(Sampling()).finish(), device)
    partial, samples = collect(Sampling(FIRST_ROWS, 2048)).finish()
    engine._taps = ()
    bare = seconds(lambda: collect(Sampling()), device)
    print(f"forward pass: {bare:.3f} s, with hooks {hooked:.3f} s ({hooked / bare:.2f}x)")

    totals = Totals(plan.taps, 1, 0.9)
    totals.add(0, 0, partial)
    tensors = {name: weights.read(name).to(device) for name in weights.shapes}
    rows = {name: (s.first_RC.to(device), s.later_RC.to(device)) for name, s in samples.items()}
    data = SearchData(
        {tap.name: tap for tap in plan.taps},
        totals.result(),
        lambda tap, limit: Sample(rows[tap.name][0], rows[tap.name][1][:limit]),
        tensors.__getitem__,
        device,
    )

    def search(**overrides: object) -> float:
        chosen = compose(overrides)
        schemes = site_schemes(layout, chosen.quant, [one.site for one in plan.applied])
        arguments = plan.applied, data, weights.shapes, chosen.search, schemes
        return seconds(lambda: search_sites(*arguments), device)

    solver, grid = search(), search(**{"search": "grid", "search.steps": 8})
    print(f"search: grid of 8 {grid:.3f} s, solver {solver:.3f} s ({grid / solver:.1f}x faster)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    hidden, mlp, heads, kv_heads, sequences, length = SHAPES[parser.parse_args().shape]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    config = LlamaConfig(vocab_size=1024, num_hidden_layers=LAYERS, **sizes)
    ids = np.random.default_rng(0).integers(0, 1024, (sequences, length))
    with tempfile.TemporaryDirectory() as folder, quiet():
        with device:
            LlamaModel(config).to(torch.bfloat16).save_pretrained(folder)
        print(
            torch.cuda.get_device_name()
            if device.type == "cuda"
            else f"{torch.get_num_threads()} CPU threads"
        )
        measure(Path(folder), config, Chunk(0, {"source": list(ids)}), device)


if __name__ == "__main__":
    main()
