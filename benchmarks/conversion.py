"""Times conversion and the gate against cp and sync, and weighs the workers at two depths."""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.common import peak_actor_memory, planned, timed
from ray_smooth.actors.workers import RayWorkers
from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.source import INDEX
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages.convert import converting
from ray_smooth.stages.converter import Converter
from ray_smooth.stages.walking import run_walk

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
IDS = '{"input_ids": [1, 2, 3]}'


def write_model(folder: Path, layers: int) -> None:
    """Layers of Llama-3-8B's shape, in bfloat16, each in a shard of its own."""
    config = LlamaConfig(**SHAPE, vocab_size=1024, num_hidden_layers=layers, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in LlamaForCausalLM(config).state_dict().items()}
    values = torch.randn(max(shape.numel() for shape in shapes.values())).mul_(0.02).bfloat16()
    files = {
        name: f"model-{(re.findall(r'[0-9]+', name) or ['ends'])[0]}.safetensors" for name in shapes
    }
    config.save_pretrained(folder)
    for file in set(files.values()):
        own = {
            n: values[: s.numel()].view(s).clone() for n, s in shapes.items() if files[n] == file
        }
        save_file(own, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


def measure(workers: RayWorkers, root: Path, layers: int) -> None:
    model, data = root / f"model-{layers}", root / "ids.jsonl"
    write_model(model, layers)
    data.write_text(IDS)
    job, output = planned(model, **{"data.path": data}), Output(root / f"out-{layers}", model)
    widths = {s.name: s.sources[0].span.width for s in job.sites}
    output.root.mkdir()
    scales = {name: torch.rand(width) + 0.5 for name, width in widths.items()}
    save_file(scales, output.scales, {"format_version": "1"})
    workers.begin("benchmark", job.settings.cluster)
    workers.release()  # new workers, whose peak memory is this model's
    shards = job.weights.shards

    def copy() -> float:
        subprocess.run(["sync"], check=True)
        line = ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', model, root / "copy"]
        taken = timed(lambda: subprocess.run(line, check=True))
        shutil.rmtree(root / "copy")
        subprocess.run(["sync"], check=True)
        return taken

    # In a job, the search has already started the workers. A first round stands in for it.
    for sites in (job.sites[:1], job.sites):
        copying, target = copy(), replace(shards, folder=output.model.folder)
        writer.create_shards(shards, target.folder)
        converter = Converter(job.weights, SavedFolds.open(output.scales, sites), target)
        journal = Journal(root / "journal", {"sites": len(sites), "layers": layers})
        part = converting(workers, job, converter, journal, lambda *_: None)
        convert = timed(partial(run_walk, workers, [part]))
        shutil.rmtree(target.folder)
    print(
        f"{layers} layers, {job.size / 1e9:.1f} GB: cp and sync {copying:.1f} s, conversion and "
        f"gate {convert:.1f} s ({convert / copying:.2f}x), "
        f"peak memory of a worker {peak_actor_memory() / 2**30:.2f} GiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on the disk to measure, with 20 GB free")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 20])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as root, RayWorkers() as workers:
        for layers in args.layers:
            measure(workers, Path(root), layers)


if __name__ == "__main__":
    main()
