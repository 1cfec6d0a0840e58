"""Weighs an evaluator against its plan."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import SMOL, SMOOTHING_ALONE, peak_actor_memory, planned
from ray_smooth import pipeline, smooth
from ray_smooth.plan.sizes import LIBRARIES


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
        pipeline.run(job.settings, job.source, (), shared)
        peak = peak_actor_memory()
    plan = job.evaluator_memory + 2 * job.held_memory + LIBRARIES
    print(
        f"At {length} tokens, an evaluator's peak is {peak / 2**30:.2f} GiB. The plan says "
        f"{plan / 2**30:.2f} GiB with the libraries ({peak / plan:.2f}x)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="plain text to evaluate on")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--length", type=int, default=4096)
    args = parser.parse_args()
    model = planned(args.model).source.folder
    with tempfile.TemporaryDirectory() as scratch:
        evaluator_peak(model, Path(scratch), args.text, args.length)


if __name__ == "__main__":
    main()
