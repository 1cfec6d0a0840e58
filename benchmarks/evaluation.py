"""Times the whole-model check in a default job, and weighs an evaluator against its plan."""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import SMOL, SMOOTHING_ALONE, peak_actor_memory, planned, timed
from ray_smooth import pipeline, smooth
from ray_smooth.plan.sizes import LIBRARIES


def job_times(folder: Path, *settings: str) -> tuple[float, float]:
    """The seconds that the whole command takes, and those of its evaluation."""
    line = [sys.executable, "-m", "ray_smooth", f"output_dir={folder}", *settings]
    whole = timed(partial(subprocess.run, line, check=True, stdout=sys.stderr))
    summary = json.loads((folder / "summary.json").read_text())
    return whole, summary["stages"]["evaluate"]["seconds"]


def check_cost(model: Path, scratch: Path, rounds: int) -> None:
    """The check runs within the evaluation, and only in a job that writes a checkpoint."""
    settings, times = [f"model={model}", "engine=transformers"], []
    settings += ["export=false", "quant.rounding=nearest", "evaluate.samples=4"]
    for number in range(rounds):
        whole, checked = job_times(scratch / f"checked-{number}", *settings)
        _, bare = job_times(scratch / f"bare-{number}", *settings, "write_model=false")
        times.append((whole, checked - bare))
    whole, added = map(median, zip(*times, strict=True))
    print(f"The check takes {added:.1f} s of {whole:.1f} s, and adds {added / (whole - added):.1%}")


def evaluator_peak(model: Path, scratch: Path, text: Path, length: int) -> None:
    folder = scratch / "long"
    smooth(model, folder, settings={"engine": "transformers", "stage": "search"} | SMOOTHING_ALONE)
    long = {
        "evaluate.path": text,
        "evaluate.samples": 2,
        "evaluate.length": length,
    } | SMOOTHING_ALONE
    job = planned(model, output_dir=folder, **long)
    with pipeline.sharing() as shared:  # new workers, which are still there to be weighed
        pipeline.run(job.settings, job.source, shared)
        peak = peak_actor_memory()
    plan = job.evaluator_memory + LIBRARIES
    print(
        f"At {length} tokens, an evaluator's peak is {peak / 2**30:.2f} GiB. The plan says "
        f"{plan / 2**30:.2f} GiB with the libraries ({peak / plan:.2f}x)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="plain text to evaluate on, for the memory")
    parser.add_argument("parts", nargs="+", choices=["check", "memory"])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3, help="of the check")
    args = parser.parse_args()
    model = planned(args.model).source.folder
    with tempfile.TemporaryDirectory() as scratch:
        if "check" in args.parts:
            check_cost(model, Path(scratch), args.rounds)
        if "memory" in args.parts:
            evaluator_peak(model, Path(scratch), args.text, args.length)


if __name__ == "__main__":
    main()
