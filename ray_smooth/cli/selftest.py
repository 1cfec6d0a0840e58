"""Runs tiny models on the cluster's own devices, and compares with transformers in the driver."""

import json
import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ray_smooth import api, pipeline
from ray_smooth.checkpoint.source import find_source
from ray_smooth.engines.rank import Rank
from ray_smooth.engines.server import CannotServe
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.loading import quiet
from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.run.prepare import prepare
from ray_smooth.settings.schema import Settings, compose
from ray_smooth.stages.serve import ServerDisagrees
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.recorder import Sampling
from ray_smooth.stats.store import load_stats
from ray_smooth.stats.table import Stats

log = logging.getLogger(__name__)

# A random model's loss says nothing about the cluster.
_ANY_LOSS = {"export": False, "evaluate.max_kl": None, "evaluate.require_gain": False}
_SEQUENCES, _HELD_OUT, _LENGTH, _VOCABULARY = 32, 4, 128, 512
# In 16 bits a few tokens go to other experts. A wrong tap or a wrong order of ranks gives about 1.
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15, "float16": 0.15}


def self_test(settings: Settings) -> str:
    """Run the self-test, and return its report.

    With several nodes, `output_dir` must be on the storage that they share.
    """
    root = settings.output_dir and Output(settings.output_dir).root
    with api.file_errors(), pipeline.sharing() as shared:
        if root:
            root.mkdir(parents=True, exist_ok=True)
        shared.workers.begin("self-test", settings.cluster)
        dtype: str = settings.engine.dtype
        if dtype == "auto":
            dtype = "bfloat16" if shared.workers.device == "cuda" else "float32"
        with tempfile.TemporaryDirectory(prefix="self-test-", dir=root or None) as folder:
            lines = [
                _test(kind, config, dtype, settings, Path(folder) / kind, shared)
                for kind, config in _configs(settings.engine.tensor_parallel_size)
            ]
    return "\n".join([*lines, "The self-test passed."])


def _configs(ranks: int) -> Iterator[tuple[str, Any]]:
    sizes: dict[str, Any] = {
        "vocab_size": _VOCABULARY,
        "hidden_size": math.lcm(64 * ranks, 128),  # each size suits blocks of 128 on every rank
        "intermediate_size": 128 * ranks,
        "num_hidden_layers": 2,
        "num_attention_heads": max(ranks, 2),
        "num_key_value_heads": ranks if ranks % 2 else ranks // 2,  # so that ranks repeat a head
        "head_dim": 128,
    }
    yield "dense", transformers.LlamaConfig(**sizes)
    sizes |= {"num_experts_per_tok": 2, "moe_intermediate_size": 128 * ranks}
    sizes["num_experts"] = max(ranks, 8)  # vLLM demands one for each rank
    yield "MoE", transformers.Qwen3MoeConfig(**sizes)


@torch.no_grad()
def _save_model(config: Any, dtype: str, folder: Path) -> None:
    """Save a random model whose channels differ widely in size, so that any mix-up shows."""
    with quiet(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, tensor in model.named_parameters():
            if tensor.dim() == 1:
                tensor.uniform_(0.3, 1.5)
            elif name.endswith(("_proj", "_proj.weight")):
                tensor.normal_(0, 0.3 * tensor.shape[-1] ** -0.5)
                tensor *= torch.empty(*tensor.shape[:-1], 1).uniform_(-1, 1).exp()
            else:
                tensor.normal_(0, 1 if "embed" in name else 2 * tensor.shape[-1] ** -0.5)
        model.to(getattr(torch, dtype)).save_pretrained(folder)


def _test(
    kind: str, config: Any, dtype: str, settings: Settings, folder: Path, shared: pipeline.Shared
) -> str:
    log.info("Self-test: a tiny %s model, in %s.", kind, dtype)
    _save_model(config, dtype, folder / "source")
    ids = np.random.default_rng(0).integers(0, _VOCABULARY, (_SEQUENCES + _HELD_OUT, _LENGTH))
    data = folder / "ids.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    plain = {"model": folder / "source", "data.path": data, "data.samples": _SEQUENCES}
    own = compose(plain | {"output_dir": folder / "out", "evaluate.samples": _HELD_OUT} | _ANY_LOSS)
    engine = settings.engine.model_copy(update={"dtype": dtype})
    own = own.model_copy(update={"engine": engine, "cluster": settings.cluster})
    result = api.run(own, shared)

    oracle = compose(plain | {"engine": "transformers", "engine.dtype": "float32"})
    job = prepare(oracle, find_source(str(oracle.model)))
    expected = _in_driver(job)
    # In 16 bits, one token that goes to another expert can set that expert's maximum.
    noisy = {tap.name for tap in job.plan.taps if tap.expert is not None and dtype != "float32"}
    error, tap = max(_errors(load_stats(folder / "out"), expected, noisy))
    name = result.summary["calibration"]["engine"]
    used = f"{name} at tensor parallel {engine.tensor_parallel_size}"
    if not error <= _TOLERANCES[dtype]:
        raise SmoothError(
            f"The self-test failed: in the {kind} model, {used} gives statistics at {tap} that "
            f"differ from transformers' by {error:.2g} (the limit is {_TOLERANCES[dtype]:g}). "
            "Do not calibrate with this engine. patches/install.sh checks its vLLM."
        )
    served = " Your scheme is NOT tested in vLLM: that takes vLLM and evaluate.served=true."
    if name == "vllm" or settings.evaluate.served:
        served = f" {_serve(own, settings, shared)}"
    return (
        f"{kind}: {used} matches transformers within {error:.1e} at {len(expected)} taps, and the "
        f"gate passed at {result.summary['gate']['worst_error']:.1e}.{served}"
    )


def _serve(own: Settings, given: Settings, shared: pipeline.Shared) -> str:
    """Export the tiny model in the user's scheme, and compare vLLM with the evaluation."""
    changes = {
        "quant": given.quant.model_copy(
            update={"ignore": (), "per_module": None, "max_size": None}
        ),
        "evaluate": own.evaluate.model_copy(update={"served": True, "answer_length": _LENGTH}),
        **{"export": True, "write_model": False, "overwrite": True},
    }
    settings = own.model_copy(update=changes)
    try:
        prepare(settings, find_source(str(settings.model)))
    except SmoothError as error:  # the user's own model may have no experts, for one
        return f"It cannot be exported in this scheme: {error}"
    try:
        served = api.run(settings, shared).summary["served"]
    except CannotServe as error:
        if given.export is True or given.evaluate.served:
            raise
        return f"Its export is NOT served here: {str(error).splitlines()[0]}"
    except ServerDisagrees as error:  # its later lines name files that the self-test removes
        raise SmoothError(
            f"The self-test failed. {str(error).splitlines()[0]}\n"
            "Suspect this vLLM's kernels for this quant scheme on this hardware."
        ) from None
    return f"vLLM serves its export as evaluated, within {served['export_gap']:.1e}."


def _in_driver(job: Job) -> Stats:
    assert job.corpus
    rank = Rank(job.engine(), 0, "cpu", torch.get_num_threads(), Path(), None)
    totals = Totals(job.plan.taps, 1, 0.0)
    for chunk in job.corpus.chunks:
        totals.add(chunk.number, 0, rank.collect(chunk, Sampling()))
    return totals.result()


def _errors(found: Stats, expected: Stats, noisy: set[str]) -> Iterator[tuple[float, str]]:
    """Each tap's relative error, in its channels' maxima and in their energy over all tokens.

    The energy also shows a wrong count of tokens.
    """
    for name, tap in expected.items():
        pairs = [[np.sqrt(s.mean_square * s.tokens) for s in (found[name], tap)]]
        if name not in noisy:
            pairs.append([found[name].absmax, tap.absmax])
        for ours, theirs in pairs:
            yield float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-30)), name
