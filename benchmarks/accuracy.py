"""Compares ray-smooth's search modes, and llm-compressor, by KL divergence after quantization."""

import argparse
import json
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import timed
from benchmarks.divergence import Judge, windows
from ray_smooth import SmoothError, smooth
from ray_smooth.actors.cluster import connect
from ray_smooth.checkpoint.source import find_source
from ray_smooth.modeling.loading import quiet
from ray_smooth.modeling.tokenizer import load_tokenizer
from ray_smooth.run.prepare import prepare
from ray_smooth.settings.schema import compose, options

RIVAL = "llmcompressor==0.15.0"
RIVAL_RECIPES = ("plain", "down", "gptq")
RIVAL_ALPHAS = (0.5, 0.6, 0.7, 0.8, 0.9)
RIVAL_GPTQ_ALPHAS = {"int8_dynamic": 0.7, "int8_static": 0.9}
SCHEMES = ("int8_dynamic", "int8_static")
FOUR_BITS = ("w4a16", "w4a8", "nvfp4", "nvfp4a16", "nvfp4_experts")
RIVAL_FOUR_BITS = ("w4a16", "nvfp4", "nvfp4_experts")
MODES = {
    "solve": {},
    "solve, exported": {"export": True},
    "solve, GPTQ": {"export": True, "quant.rounding": "gptq"},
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
                chosen = settings | mode | {"quant": scheme, "overwrite": True, "stage": "convert"}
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
        if recipe == "gptq":
            for scheme in args.schemes:
                folder, alpha = scratch / f"gptq-{scheme}", RIVAL_GPTQ_ALPHAS[scheme]
                runs.append({"alpha": alpha, "down": True, "scheme": scheme, "folder": str(folder)})
                rows.append(("llm-compressor, rotation, SmoothQuant, GPTQ", scheme, folder))
            continue
        down = recipe == "down"
        for alpha in RIVAL_ALPHAS:
            folder = scratch / f"{recipe}-{alpha}"
            label = f"llm-compressor, alpha {alpha}{', with a down mapping' if down else ''}"
            runs.append({"alpha": alpha, "down": down, "folder": str(folder)})
            rows += [(label, scheme, folder) for scheme in args.schemes]
    request = {"model": str(model), "input_ids": ids_BT.tolist(), "dtype": "float32", "runs": runs}
    run_rival(request, scratch, args.rival_env)
    yield from rows


def four_bits(
    model: Path,
    settings: Mapping[str, object],
    ids_BT: torch.Tensor,
    scratch: Path,
    args: argparse.Namespace,
) -> Iterator[Run]:
    """Yields each tool's exports. Each is made by a whole process, whose time is printed."""
    for scheme in args.schemes:
        chosen = {**settings, "quant": scheme, "quant.group_size": 64, "export": True}
        chosen |= {"model": model, "output_dir": scratch / scheme, "write_model": False}
        line = [sys.executable, "-m", "ray_smooth", *(f"{k}={v}" for k, v in chosen.items())]
        seconds = timed(partial(subprocess.run, line, check=True, stdout=sys.stderr))
        print(f"ray-smooth took {seconds:.0f} s for {scheme}", flush=True)
        yield "ray-smooth", scheme, scratch / scheme / "quantized"
    for scheme in () if args.no_rival else args.schemes:
        rival_python(args.rival_env)  # installing it is not part of the time
        run = {"scheme": scheme, "folder": str(scratch / f"rival-{scheme}")}
        runs = [{**run, "awq": args.rival_awq}]
        request = {"model": str(model), "input_ids": ids_BT.tolist(), "runs": runs}
        request["dtype"] = args.rival_dtype
        seconds = timed(partial(run_rival, request, scratch, args.rival_env))
        print(f"llm-compressor took {seconds:.0f} s for {scheme}", flush=True)
        yield "llm-compressor", scheme, Path(run["folder"])


def rotation(
    model: Path,
    settings: Mapping[str, object],
    judge: Judge,
    scratch: Path,
    args: argparse.Namespace,
) -> None:
    """Prints a row for each scheme: its export with GPTQ, without rotation and with it."""
    columns = [f"{text.name}{how}" for how in ("", ", rotated") for text in args.tests]
    print(f"| scheme | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    common = {"export": True, "write_model": False, "overwrite": True, "stage": "convert"}
    with connect(compose({}).cluster):
        for scheme in args.schemes:
            chosen = {**settings, **common, "quant": scheme, "quant.rounding": "gptq"}
            chosen["quant.group_size"] = 128 if scheme == "fp8_block" else 64
            cells = []
            try:
                for rotate in (False, True):
                    folder = scratch / f"rotate-{rotate}"  # each keeps its statistics
                    result = smooth(model, folder, settings=chosen | {"rotate": rotate})
                    cells += [f"{kl:.4f}" for kl in judge(result.quantized, static=False).values()]
            except SmoothError as error:
                cells.append(str(error))
            print(f"| {scheme} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="plain text to calibrate on")
    parser.add_argument("tests", type=Path, nargs="+", help="plain texts to evaluate on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES))
    parser.add_argument("--alphas", nargs="*", type=float, default=[0.5, 0.8])
    parser.add_argument("--schemes", nargs="+", choices=options("quant"), default=SCHEMES)
    parser.add_argument("--rotation", action="store_true", help="compare rotate=false and true")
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
        help="llm-compressor's rows: SmoothQuant at five alphas (plain), the same with a mapping "
        "for down_proj (down), and rotation, SmoothQuant and GPTQ (gptq)",
    )
    parser.add_argument(
        "--rival-dtype",
        default="auto",
        help="for its four-bit runs. float32 is far faster on a CPU without bfloat16 instructions",
    )
    parser.add_argument("--rival-awq", action="store_true", help="for experts too; it takes hours")
    parser.add_argument("--no-rival", action="store_true", help="leave llm-compressor out")
    parser.add_argument("--rival-env", type=Path, default=Path(".venv-llm-compressor"))
    args = parser.parse_args()
    narrow = set(args.schemes) & set(FOUR_BITS)
    compared = FOUR_BITS if args.no_rival else RIVAL_FOUR_BITS
    if not args.rotation and not set(args.schemes) <= set(compared if narrow else SCHEMES):
        parser.error(f"compare int8 alone, or else {', '.join(compared)}. --rotation takes all")

    source = find_source(args.model)
    source.fetch_weights()
    settings = {
        "engine": "vllm" if args.ranks else "transformers",
        "engine.tensor_parallel_size": args.ranks or 1,
        "data.path": args.calibration,
        "data.samples": 16,
        "data.length": 512,
    }
    corpus = prepare(compose(settings), source).corpus
    assert corpus
    ids_BT = torch.from_numpy(
        np.stack([ids for c in corpus.chunks for ids in c.streams["source"]])
    ).long()
    tokenizer = load_tokenizer(source)
    texts = {
        path.name: windows(tokenizer, path, args.windows, 512, args.parts) for path in args.tests
    }

    with tempfile.TemporaryDirectory() as folder, quiet():
        judge, scratch = Judge(source.folder, ids_BT, texts), Path(folder)
        if args.rotation:
            rotation(source.folder, settings, judge, scratch, args)
            return
        columns = [f"{scheme}, {name}" for scheme in args.schemes for name in texts]
        print(f"| scales | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
        groups = [
            iter([("none", scheme, source.folder) for scheme in args.schemes]),
            ours(source.folder, settings, scratch, args),
        ]
        if args.rivals and not args.no_rival:
            groups.append(rival(source.folder, ids_BT, scratch, args))
        if narrow:
            groups = [four_bits(source.folder, settings, ids_BT, scratch, args)]
        cells: list[float] = []
        for label, scheme, checkpoint in chain(*groups):
            cells += judge(checkpoint, static=scheme == "int8_static").values()
            if len(cells) == len(columns):
                print(f"| {label} | {' | '.join(f'{cell:.4f}' for cell in cells)} |", flush=True)
                cells = []


if __name__ == "__main__":
    main()
