"""Runs whole jobs on random HY3 models, with ten times the tokens, the layers or the experts."""

import argparse
import json
import re
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

from benchmarks.common import peak_memory, timed
from ray_smooth import api, pipeline
from ray_smooth.modeling.loading import quiet
from ray_smooth.settings.schema import compose

NARROW = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "head_dim": 16}
WIDE = {"hidden_size": 1024, "intermediate_size": 512, "moe_intermediate_size": 512, "head_dim": 64}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512}
STAGES = ("calibrate", "search", "round", "evaluate", "convert")
HOLDERS = {  # of memory, and their tasks
    "search and round": ("search",),
    "evaluate and convert": ("evaluate", "compare", "convert", "verify"),
    "collector": ("calibrate",),
}
CASES = {  # layers, experts, sequences of 256 tokens
    "warm-up": (2, 19, 8),
    "8 layers, 19 experts": (8, 19, 64),
    "10x the tokens": (8, 19, 640),
    "10x the experts": (8, 192, 64),
    "10x the experts and the layers": (80, 192, 64),
}
WIDE_CASES = {  # 176 experts fill a rounder's batch
    "warm-up": (2, 8, 4),
    "2 layers, 16 experts": (2, 16, 16),
    "10x the layers": (20, 16, 16),
    "176 experts": (1, 176, 16),
    "10x the experts": (1, 1760, 16),
}


class Peak(threading.Thread):
    """The most memory that one worker has held, by the first word of its task's name."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.bytes: Counter[str] = Counter()
        self.over = threading.Event()

    def run(self) -> None:
        last: dict[int, str] = {}
        while not self.over.wait(0.2):
            for process in psutil.process_iter(["cmdline"]):
                if task := re.match(r"ray::(\w+)", "".join(process.info["cmdline"] or ())):
                    with suppress(OSError, IndexError):  # it has ended
                        held = peak_memory(process.pid)
                        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
                        if last.get(process.pid) == task[1]:  # or the peak may be another task's
                            self.bytes |= {task[1]: held}
                    last[process.pid] = task[1]


def save_model(folder: Path, wide: bool, layers: int, experts: int) -> None:
    sizes = {"num_hidden_layers": layers, "num_experts": experts, **HEADS}
    if wide:
        config = transformers.HYV3Config(**WIDE, **sizes, mlp_layer_types=["sparse"] * layers)
    else:
        config = transformers.HYV3Config(**NARROW, **sizes, initializer_range=0.1)
    with quiet():
        torch.manual_seed(0)
        dtype = torch.bfloat16 if wide else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.save_pretrained(folder, max_shard_size="1GB")


def run_case(
    root: Path, shared: pipeline.Shared, args: argparse.Namespace, case: tuple[int, int, int]
) -> str:
    layers, experts, count = case
    save_model(root / "source", args.wide, layers, experts)
    ids = np.random.default_rng(0).integers(0, 512, (count + 1, 256)).tolist()
    (root / "ids.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ids))
    settings = {"model": root / "source", "output_dir": root / "out", "engine": "transformers"}
    settings |= {"data.path": root / "ids.jsonl", "data.samples": count, "evaluate.samples": 1}
    settings |= {"quant": args.quant, "export": True}
    if args.wide:  # so that it fits in 16 GB
        settings |= {"engine.dtype": "bfloat16", "cluster.searchers": 1, "cluster.converters": 1}
    peak, results = Peak(), []
    shared.workers.release()
    peak.start()
    total = timed(lambda: results.append(api.run(compose(settings), shared)))
    peak.over.set()
    summary = results[0].summary
    stages = [summary["stages"].get(name, {"seconds": 0})["seconds"] for name in STAGES]
    cells = [
        f"{summary['sites']['smoothed'] + summary['sites']['unchanged']:,}",
        f"{summary['calibration']['tokens']:,}",
        *(f"{seconds:.1f} s" for seconds in (*stages, total - sum(stages))),
        *(
            f"{max(peak.bytes[task] for task in tasks) / 2**20:.0f} MiB"
            for tasks in HOLDERS.values()
        ),
        f"{(root / 'out/report.html').stat().st_size / 1e6:.2f} MB",
    ]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    parser.add_argument("--quant", default="nvfp4")
    parser.add_argument("--wide", action="store_true", help="with experts of a real model's size")
    args = parser.parse_args()
    times = "calibrate | search | round | evaluate and check | convert and gate | plan and report"
    print(f"| case | sites | tokens | {times} | {' | '.join(HOLDERS)} | report |")
    with tempfile.TemporaryDirectory() as scratch, pipeline.sharing() as shared:
        for number, (name, case) in enumerate((WIDE_CASES if args.wide else CASES).items()):
            row = run_case((args.keep or Path(scratch)) / str(number), shared, args, case)
            if number:
                print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
