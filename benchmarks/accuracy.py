"""Compares ray-smooth's search modes, and llm-compressor, by KL divergence in int8."""

import argparse
import json
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import SMOOTHING_ALONE
from benchmarks.divergence import Judge, windows
from ray_smooth import smooth
from ray_smooth.actors.cluster import connect
from ray_smooth.checkpoint.source import Source, find_source
from ray_smooth.modeling.loading import quiet
from ray_smooth.modeling.tokenizer import load_tokenizer
from ray_smooth.run.prepare import prepare
from ray_smooth.settings.schema import compose

RIVAL = "llmcompressor==0.15.0"
RIVAL_RECIPES = ("plain", "down")
RIVAL_ALPHAS = (0.5, 0.6, 0.7, 0.8, 0.9)
SCHEMES = ("int8_dynamic", "int8_static")
MODES = {
    "solve": {},
    "solve, exported": {"export": True},
    "grid": {"search": "grid"},
    "act_first": {"search": "act_first"},
}

Run = tuple[str, str, Path]  # a row's label, the scheme, and the checkpoint


def ours(
    model: Path, settings: dict[str, object], scratch: Path, args: argparse.Namespace
) -> Iterator[Run]:
    modes = {mode: MODES[mode] for mode in args.modes}
    modes |= {f"alpha {alpha}": {"smooth.alpha": alpha} for alpha in args.alphas}
    with connect(compose({}).cluster):
        for label, mode in modes.items():
            for scheme in args.schemes:
                chosen = settings | SMOOTHING_ALONE | {"evaluate.samples": 0} | mode
                chosen |= {"quant": scheme, "overwrite": True, "stage": "convert"}
                result = smooth(model, scratch / "ours", settings=chosen)
                folder = result.quantized if "export" in mode else result.model
                yield f"ray-smooth, {label}", scheme, folder


def rival_python(environment: Path) -> Path:
    python = environment.absolute() / "bin" / "python"
    if not python.exists():
        venv.create(environment, with_pip=True)
        same_torch = f"torch=={version('torch').partition('+')[0]}"
        line = [python, "-m", "pip", "install", "-q", same_torch, RIVAL]
        subprocess.run(line, check=True, stdout=sys.stderr)
    return python


def run_rival(request: Mapping[str, object], scratch: Path, environment: Path) -> None:
    """Has llm_compressor_smooth.py write the checkpoints that the request asks for."""
    path = scratch / "request.json"
    path.write_text(json.dumps(request))
    line = [rival_python(environment), Path(__file__).with_name("llm_compressor_smooth.py"), path]
    subprocess.run(line, check=True, stdout=sys.stderr, cwd=scratch)


def rival(
    model: Path, ids_BT: torch.Tensor, scratch: Path, args: argparse.Namespace
) -> Iterator[Run]:
    """Yields llm-compressor's checkpoints for the chosen recipes, row by row.

    It loads the model in float32, so that no step's result is rounded to bfloat16.
    """
    runs: list[dict[str, object]] = []
    rows: list[Run] = []
    for recipe in args.rivals:
        down = recipe == "down"
        for alpha in RIVAL_ALPHAS:
            folder = scratch / f"{recipe}-{alpha}"
            label = f"llm-compressor, alpha {alpha}{', with a down mapping' if down else ''}"
            runs.append({"alpha": alpha, "down": down, "folder": str(folder)})
            rows += [(label, scheme, folder) for scheme in args.schemes]
    request = {"model": str(model), "input_ids": ids_BT.tolist(), "dtype": "float32", "runs": runs}
    run_rival(request, scratch, args.rival_env)
    yield from rows


def calibration_windows(source: Source, settings: Mapping[str, object]) -> torch.Tensor:
    """The tokens that a job with these settings calibrates on, for the other tool and the judge."""
    corpus = prepare(compose(settings), source).corpus
    assert corpus
    windows_BT = np.stack([ids for chunk in corpus.chunks for ids in chunk.streams["source"]])
    return torch.from_numpy(windows_BT).long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="plain text to calibrate on")
    parser.add_argument("tests", type=Path, nargs="+", help="plain texts to evaluate on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES))
    parser.add_argument("--alphas", nargs="*", type=float, default=[0.5, 0.8])
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--windows", type=int, default=8, help="of each text, to evaluate on")
    parser.add_argument(
        "--parts", action="store_true", help="a window starts each equal part, not end to end"
    )
    parser.add_argument("--ranks", type=int, help="calibrate on vLLM, at this tensor-parallel size")
    parser.add_argument(
        "--rivals",
        nargs="*",
        choices=RIVAL_RECIPES,
        default=RIVAL_RECIPES,
        help="llm-compressor's rows: SmoothQuant at five alphas (plain), and the same with a "
        "mapping for down_proj (down)",
    )
    parser.add_argument("--no-rival", action="store_true", help="leave llm-compressor out")
    parser.add_argument("--rival-env", type=Path, default=Path(".venv-llm-compressor"))
    args = parser.parse_args()

    source = find_source(args.model)
    source.fetch_weights()
    settings = {
        "engine": "vllm" if args.ranks else "transformers",
        "engine.tensor_parallel_size": args.ranks or 1,
        "data.path": args.calibration,
        "data.samples": 16,
        "data.length": 512,
    }
    ids_BT = calibration_windows(source, settings)
    tokenizer = load_tokenizer(source)
    texts = {
        path.name: windows(tokenizer, path, args.windows, 512, args.parts) for path in args.tests
    }

    with tempfile.TemporaryDirectory() as folder, quiet():
        judge, scratch = Judge(source.folder, ids_BT, texts), Path(folder)
        columns = [f"{scheme}, {name}" for scheme in args.schemes for name in texts]
        print(f"| scales | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
        groups = [
            iter([("none", scheme, source.folder) for scheme in args.schemes]),
            ours(source.folder, settings, scratch, args),
        ]
        if args.rivals and not args.no_rival:
            groups.append(rival(source.folder, ids_BT, scratch, args))
        cells: list[float] = []
        for label, scheme, checkpoint in chain(*groups):
            cells += judge(checkpoint, static=scheme == "int8_static").values()
            if len(cells) == len(columns):
                print(f"| {label} | {' | '.join(f'{cell:.4f}' for cell in cells)} |", flush=True)
                cells = []


if __name__ == "__main__":
    main()
