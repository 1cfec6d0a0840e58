"""Commands and settings for the user to paste into a shell."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ray_smooth.export.selection import Selection
from ray_smooth.export.serving import most_ranks, serving, shared_experts_differ, vllm_needs
from ray_smooth.modeling.tokenizer import uses_tekken
from ray_smooth.run.job import Job
from ray_smooth.settings.schema import compose, options, read_preset

_NOT_OF_THE_RESULT = ("model", "output_dir", "upload_to", "overwrite", "stage", "engine", "cluster")
_HYDRA_SYNTAX = re.compile(r"[\\()\[\]{}:=, \t]")  # in a value, each needs a backslash before it


def with_commands(job: Job, selection: Selection, export: Path) -> dict[str, Any]:
    """What `serving` says, with each server's `command`."""
    found = serving(selection, job.layout.taps, job.config)
    ranks = most_ranks(selection, job.layout.taps, job.settings.engine.tensor_parallel_size)
    if not job.config.is_encoder_decoder:  # vLLM needs a plugin for those
        found["command"] = _vllm_command(job, selection, export, ranks)
    if "refusal" not in found["sglang"]:
        found["sglang"]["command"] = _sglang_command(job, selection, export, ranks)
    return found


def _vllm_command(job: Job, selection: Selection, export: Path, ranks: int) -> str:
    words, needs = ["vllm", "serve", str(export)], vllm_needs(selection)
    if ranks > 1:
        words += ["--tensor-parallel-size", str(ranks)]
    if needs.linear_backend:
        words += ["--linear-backend", needs.linear_backend]
    if needs.linear_backend == "humming":  # which would fall back to unrounded activations
        words.insert(0, "VLLM_STRICT_QUANT_SCHEME=1")
    if needs.dtype:
        words += ["--dtype", needs.dtype]
    if selection.caches:
        words += ["--kv-cache-dtype", "fp8"]
    if uses_tekken(job.source):
        words += ["--tokenizer-mode", "mistral"]
    if job.source.trusted:
        words.append("--trust-remote-code")
    return shlex.join(words)


def _sglang_command(job: Job, selection: Selection, export: Path, ranks: int) -> str:
    words = ["sglang", "serve", "--model-path", str(export)]
    if ranks > 1:
        words += ["--tp-size", str(ranks)]
    if shared_experts_differ(selection):
        words.append("--disable-shared-experts-fusion")
    if selection.caches:
        words += ["--kv-cache-dtype", "fp8_e4m3"]
    if job.source.trusted:
        words.append("--trust-remote-code")
    return shlex.join(words)


def sparing_setting(job: Job, blocks: Iterable[str]) -> str:
    """The run's `quant.ignore`, with these blocks added."""
    return shlex.quote(f"quant.ignore={_typed([*job.settings.quant.ignore, *blocks])}")


def job_command(settings: Mapping[str, Any]) -> str:
    """The command with those of a summary's settings that shape the result, and are no defaults."""
    quant = {key: settings["quant"][key] for key in ("activations", "weights", "experts")}
    presets = {name: read_preset(name).model_dump() for name in options("quant")}
    groups = {
        "quant": max(
            presets, key=lambda name: [presets[name][k] == one for k, one in quant.items()]
        ),
        "search": settings["search"]["mode"],
    }
    usual, defaults = compose({}).model_dump(mode="json"), compose(groups).model_dump(mode="json")
    words = ["ray-smooth", f"model={settings['model']}", "output_dir=out"]
    if defaults["quant"] != usual["quant"]:
        words.append(f"quant={groups['quant']}")
    if defaults["search"] != usual["search"]:
        words.append(f"search={groups['search']}")
    return shlex.join([*words, *_changes(settings, defaults)])


def _changes(
    ours: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    for name, value in ours.items():
        key, default = prefix + name, defaults[name]
        if key in _NOT_OF_THE_RESULT or value == default:
            continue
        if isinstance(value, dict) and isinstance(default, dict) and default:
            yield from _changes(value, default, f"{key}.")
        else:  # the command line takes a path or a name as it is typed
            yield f"{key}={value if isinstance(value, str) else _typed(value)}"


def _typed(value: Any) -> str:
    """In Hydra's syntax."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_typed(key)}:{_typed(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    return _HYDRA_SYNTAX.sub(r"\\\g<0>", value) if isinstance(value, str) else json.dumps(value)
