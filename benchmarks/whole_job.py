"""Times whole processes: the start, a job against llm-compressor's, and a sweep's later runs."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.accuracy import rival_python, run_rival
from benchmarks.common import SMOL, planned, timed

BARE_START = """
from ray_smooth.actors.embedded import environment, private_environment
with private_environment() as variables, environment(variables):
    import ray, torch, transformers
    ray.init({})
    print("ready", flush=True)
    ray.shutdown()
"""
FIRST_CHUNK = """
from ray_smooth.cli import main as cli
from ray_smooth.actors import dispatch
def take(board):  # the engine has started, and its first chunk would go out now
    print("ready", flush=True)
    raise dispatch.SmoothError("stopped")
dispatch._Scheduler._take = take
cli.main()
"""


def until_ready(program: Path, text: str, arguments: list[str]) -> float:
    program.write_text(text)
    start, line = time.perf_counter(), [sys.executable, program, *arguments]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        next(output for output in process.stdout if output.strip() == b"ready")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("parts", nargs="+", choices=["start", "job", "rival", "sweep"])
    parser.add_argument("--rival-env", type=Path, default=Path(".venv-llm-compressor"))
    parser.add_argument("--rounds", type=int, default=5, help="of the start")
    args = parser.parse_args()
    job = planned(SMOL, **{"data.path": args.text})
    assert job.corpus
    ours = [f"model={job.source.folder}", f"data.path={args.text}", "engine=transformers"]
    ours += ["evaluate.samples=0", "export=false", "quant.rounding=nearest"]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def run(*line: object) -> float:
            words = list(map(str, line))
            return timed(lambda: subprocess.run(words, check=True, stdout=sys.stderr))

        if "start" in args.parts:
            arguments = [*ours, f"output_dir={scratch / 'start'}"]
            programs = [BARE_START.format(x) for x in ("", "include_dashboard=False")]
            rounds = [
                [until_ready(scratch / "start.py", x, arguments) for x in (*programs, FIRST_CHUNK)]
                for _ in range(args.rounds)
            ]
            bare, lean, first = map(median, zip(*rounds, strict=True))
            print(f"first chunk: {first:.1f} s")
            print(f"imports and ray.init(): {bare:.1f} s ({first / bare:.2f}x)")
            print(f"the same without the dashboard: {lean:.1f} s ({first / lean:.2f}x)", flush=True)
        command = [sys.executable, "-m", "ray_smooth", *ours]
        if "job" in args.parts:
            seconds = run(*command, f"output_dir={scratch / 'job'}", "smooth.alpha=0.8")
            print(f"ray-smooth on {job.corpus.tokens:,} tokens: {seconds:.1f} s", flush=True)
        if "rival" in args.parts:
            ids = [ids.tolist() for chunk in job.corpus.chunks for ids in chunk.streams["source"]]
            runs = [{"alpha": 0.8, "down": False, "folder": str(scratch / "rival")}]
            request = {"model": str(job.source.folder), "input_ids": ids, "runs": runs}
            rival_python(args.rival_env)  # installing it is not part of the time
            seconds = timed(lambda: run_rival(request, scratch, args.rival_env))
            print(f"llm-compressor: {seconds:.1f} s", flush=True)
        if "sweep" in args.parts:
            start = time.time()
            run(*command, f"output_dir={scratch / 'sweep'}", "smooth.alpha=0.5,0.6,0.7", "-m")
            ends = sorted(path.stat().st_mtime for path in scratch.glob("sweep/*/summary.json"))
            first, *later = (end - begin for begin, end in zip([start, *ends], ends, strict=False))
            worst = max(later)
            print(
                f"sweep: first run {first:.1f} s, a later one {worst:.1f} s ({worst / first:.2f}x)"
            )


if __name__ == "__main__":
    main()
