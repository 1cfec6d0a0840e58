"""Times an engine with all of calibration's work, against the same engine and tokens without."""

import argparse
import itertools
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.common import SMOL, planned, side_by_side
from ray_smooth.actors.collector import RankInfo, engine_environment, rank_environments
from ray_smooth.engines.calibration import sampling
from ray_smooth.engines.rank import Rank
from ray_smooth.stats.recorder import Recorder, Sampling
from ray_smooth.utils.patching import replaced
from ray_smooth.utils.process import keep_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--engine", default="vllm", choices=["vllm", "transformers"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    settings = {"engine": args.engine, "data.path": args.text}
    job, device = planned(args.model, **settings), "cuda" if torch.cuda.is_available() else "cpu"
    assert job.corpus
    spec, corpus = job.engine(), job.corpus
    chunks = corpus.chunks[:2]  # of 16, so rows are sampled from every other one, as in the job
    (own,) = rank_environments([RankInfo("", "0" * (device == "cuda"), "127.0.0.1", 1)])
    os.environ.update(own | engine_environment(spec, "127.0.0.1", "benchmark"))
    with tempfile.TemporaryDirectory() as folder:
        rank = Rank(spec, 0, device, torch.get_num_threads(), Path(folder), f"{folder}/meeting")

        keep_freed_memory()  # as a collector does

        def bare() -> None:
            with replaced(rank.engine, "_taps", ()), replaced(rank.engine, "_expert_taps", {}):
                for chunk in chunks:
                    rank.engine.run(chunk, Recorder((), 1, rank.engine.device, Sampling(), {}))

        numbers = itertools.count()  # a job replaces no file either

        def hooked() -> None:
            for chunk in chunks:
                rank.collect(
                    replace(chunk, number=next(numbers)), sampling(job.settings, corpus, chunk)
                )

        works = {f"{sum(chunk.tokens for chunk in chunks)} tokens, no hooks": bare, "hooks": hooked}
        side_by_side(works, args.rounds)


if __name__ == "__main__":
    main()
