"""Sets each scheme's export, unrotated and rotated, beside llm-compressor's best recipe."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.accuracy import calibration_windows, rival_python, run_rival
from benchmarks.common import SMOL, timed
from benchmarks.divergence import Judge, windows
from ray_smooth.checkpoint.source import find_source
from ray_smooth.modeling.loading import quiet
from ray_smooth.modeling.tokenizer import load_tokenizer
from ray_smooth.settings.schema import options

TOOLS = ("ours", "rotated", "rival")
_UNFIT = ("fp8_block", "w4afp8", "nvfp4_experts", "mxfp4_experts")  # for the default model
DENSE = [scheme for scheme in options("quant") if scheme not in _UNFIT]
# SmoothQuant's strength in llm-compressor's 8-bit recipes. Its 4-bit ones use AWQ.
RIVAL_ALPHAS = {"int8_dynamic": 0.7, "int8_static": 0.9, "fp8_dynamic": 0.7, "fp8_static": 0.7}


def ours(settings: Mapping[str, object], scheme: str, folder: Path) -> None:
    chosen = {**settings, "output_dir": folder, "export": True, "write_model": False}
    chosen |= {"quant": scheme, "evaluate.samples": 0}
    chosen |= {"quant.group_size": 64, "overwrite": True}
    line = [sys.executable, "-m", "ray_smooth", *(f"{k}={v}" for k, v in chosen.items())]
    subprocess.run(line, check=True, stdout=sys.stderr)


def rival(
    request: Mapping[str, object], scheme: str, folder: Path, args: argparse.Namespace
) -> None:
    run = {"scheme": scheme, "folder": str(folder / "quantized"), "awq": args.rival_awq}
    dtype = "float32" if args.rival_awq else "auto"  # many CPUs are 7 times slower in bfloat16
    if scheme in RIVAL_ALPHAS:  # in float32, so that no step's result is rounded to bfloat16
        run, dtype = run | {"alpha": RIVAL_ALPHAS[scheme], "down": True}, "float32"
    shutil.rmtree(folder / "quantized", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    run_rival({**request, "dtype": dtype, "runs": [run]}, folder, args.rival_env)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="plain text to calibrate on")
    parser.add_argument("tests", type=Path, nargs="+", help="plain texts to evaluate on")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--schemes", nargs="+", choices=options("quant"), default=DENSE)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the runs, which then calibrate and rotate only once"
    )
    parser.add_argument("--rival-awq", action="store_true", help="for experts too; it is slow")
    parser.add_argument("--rival-env", type=Path, default=Path(".venv-llm-compressor"))
    args = parser.parse_args()

    source = find_source(args.model)
    source.fetch_weights()
    settings = {"model": source.folder, "engine": "transformers", "data.path": args.calibration}
    settings |= {"data.samples": 16, "data.length": 512}
    ids_BT, tokenizer = calibration_windows(source, settings), load_tokenizer(source)
    texts = {path.name: windows(tokenizer, path, 8, 512) for path in args.tests}
    request = {"model": str(source.folder), "input_ids": ids_BT.tolist()}
    makers = {
        "ours": partial(ours, settings),
        "rotated": partial(ours, settings | {"rotate": True}),
        "rival": partial(rival, request, args=args),
    }
    if "rival" in args.tools:
        rival_python(args.rival_env)  # installing it is not part of the time

    print(f"| scheme | tool | {' | '.join(texts)} | seconds |\n{'| --- ' * (len(texts) + 3)}|")
    with tempfile.TemporaryDirectory() as scratch, quiet():
        judge = Judge(source.folder, ids_BT, texts)
        for scheme, tool in product(args.schemes, args.tools):
            folder = Path(args.keep or scratch, tool).absolute()
            seconds = timed(partial(makers[tool], scheme, folder))
            cells = [f"{kl:.4f}" for kl in judge(folder / "quantized", static=False).values()]
            print(f"| {scheme} | {tool} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)
            if not args.keep:
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
