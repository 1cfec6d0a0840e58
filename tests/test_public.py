"""The public surface: every Python name and every setting that the manual documents.

A program written against a release must keep working, so only add to this file.
"""

import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import ray_smooth
from ray_smooth import GateError, SmoothError, SmoothQuantConfig, load_stats, smooth, smooth_module
from ray_smooth.architecture import (
    MLP,
    Architecture,
    Attention,
    Fold,
    Linear,
    MoE,
    NoNorm,
    Norm,
    Readers,
    Rope,
    Span,
    Stack,
    Ties,
)
from ray_smooth.settings.schema import Settings
from ray_smooth.settings.validation import keys_of
from tests import command, tiny
from tests.test_stored import dotted

pytestmark = pytest.mark.usefixtures("in_process")

RULES = {
    "alpha": {"down": 0.6},
    "only_appliers": ["ln_to_qkv", "vo", "down"],
    "skip_appliers": ["vo"],
    "include": ["model.layers.*"],
    "exclude": ["model.layers.0.self_attn", "*.absent"],
    "per_module": [{"match": "*.1.self_attn", "alpha": 0.4, "appliers": ["qk"]}],
    "observe_include": ["*"],
    "observe_exclude": ["*.0.mlp.experts.0.*"],
    "unmatched": "warn",
    "architecture": __file__,
}
# Each has another value than its default. One job takes them all.
IN_ONE_JOB = {
    "stage": "convert",
    "export": True,
    "write_model": False,
    "overwrite": True,
    "seed": 3,
    "trust_remote_code": True,
    "data.path": "text.jsonl",
    "data.column": "body",
    "data.subset": "all",
    "data.split": "test",
    "data.samples": 6,
    "data.on_error": "skip",
    "data.length": 64,
    "data.quotes": "text",
    "stats_from_other_weights": True,
    "evaluate.quote": True,
    "engine.replicas": 2,
    "engine.dtype": "float32",
    "engine.stream": True,
    "calibrate.ema_momentum": 0.5,
    "calibrate.percentile": 99.0,
    "calibrate.percentile_stride": 2,
    "calibrate.rows": 64,
    "calibrate.gradients": False,
    "calibrate.expert_rows": 16,
    "quant.activations.type": "fp8",
    "quant.weights.type": "fp8",
    "quant.kv_cache": "fp8",
    "quant.group_size": 32,
    "quant.activations.granularity": "token",
    "quant.weights.granularity": "channel",
    "quant.ignore": ["*.o_proj"],
    "search.min": 0.2,
    "search.max": 0.8,
    "search.steps": 3,
    "search.use_ema": True,
    "search.clamp_min": 0.1,
    "search.clamp_max": 5.0,
    "search.power_of_two": True,
    "evaluate.samples": 1,
    "evaluate.length": 32,
    "evaluate.path": "text.jsonl",
    "evaluate.max_kl": 0.9,
    "cluster.address": "local",
    "cluster.device": "cpu",
    "cluster.searchers": 1,
    "cluster.converters": 1,
    "cluster.wait_seconds": 9.0,
    "cluster.timeout_seconds": 99.0,
    "cluster.retries": 1,
    "cluster.dashboard": True,
    **{f"smooth.{name}": value for name, value in RULES.items()},
}
# These exclude the job above, or each other.
ALONE = {
    "stats": "earlier/stats",
    "scales": "smooth_alpha_search.json",
    "self_test": True,
    "rotate": True,
    "evaluate.require_gain": True,
    "evaluate.served": True,
    "evaluate.sensitivity": True,
    "quant.target_kl": 0.05,
    "quant.max_size": 80_000_000_000,
    "evaluate.compare": ("org/other",),
    "evaluate.answer_length": 64,
    "data.generate": True,
    "data.pictures": False,
    "upload_to": "s3://bucket/run",
    "quant.experts": "nvfp4",
    "quant.per_module": {"*.self_attn": "w4a16"},
    "quant.rounding": "gptq",
    "engine.tensor_parallel_size": 2,
    "engine.vllm_args": {"max_num_seqs": 64},
    **{f"calibrate.{group}": False for group in ("norms", "attention", "down", "experts")},
}
OPTIONS = {
    "engine": ["auto", "transformers", "vllm"],
    "quant": [
        "int8_dynamic",
        "int8_static",
        "fp8_dynamic",
        "fp8_static",
        "fp8_block",
        "w4a16",
        "w4a8",
        "nvfp4",
        "nvfp4a16",
        "nvfp4_experts",
        *("mxfp4", "mxfp4a16", "mxfp4_experts", "mxfp8", "w4a16_asym", "w8a16", "w4afp8"),
    ],
    "search": ["solve", "grid", "act_first", "fixed"],
    "stage": ["plan", "calibrate", "search", "round", "convert", "all"],
    "+experiment": ["hy3"],
}


def blocks(config, index):
    """Qwen2-MoE, with every documented argument. This file is also its architecture file."""
    q, k, v = (Linear(f"self_attn.{name}_proj") for name in "qkv")
    rows = Span(
        start=0, size=config.head_dim, blocks=config.num_attention_heads, stride=config.head_dim
    )
    attention = Attention(
        module="self_attn",
        norm=Norm(module="input_layernorm", offset=0.0),
        q=Linear(module=q.module, rows=rows, transposed=False, quantized=True),
        k=k,
        v=v,
        o=Linear("self_attn.o_proj"),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        rope=Rope(size=config.head_dim, neighbours=False),
        q_norm=None,
        k_norm=None,
        cross=False,
    )
    norm = Norm("post_attention_layernorm")
    if index in config.mlp_only_layers:
        gate, up, down = (Linear(f"mlp.{name}_proj") for name in ("gate", "up", "down"))
        none = NoNorm(reason="a fold of our own covers it")
        mlp = MLP(module="mlp", norm=none, gate=gate, up=up, down=down, activation="silu")
        return [attention, mlp, Fold(applier="own", source=norm, sinks=[gate, up])]
    moe = MoE(
        module="mlp",
        norm=norm,
        router="mlp.gate",
        count=config.num_experts,
        active=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        names=("gate_proj", "up_proj", "down_proj"),
        stacked=("experts.gate_up_proj", "experts.down_proj"),
        shared="mlp.shared_expert",
        shared_gate="mlp.shared_expert_gate",
        renames={},
        readers=[],
        activation=None,
        interleaved=False,
        no_down=None,
        weighs_input=False,
        router_reads_norm=True,
        latent=None,
    )
    vo = Readers(
        applier="vo",
        module="self_attn",
        source=v,
        linears=[attention.o],
        ties=Ties(groups=config.num_key_value_heads, head_dim=config.head_dim),
        power=1.0,
        cross=False,
    )
    qkv = Readers(applier="ln_to_qkv", source=attention.norm, linears=[q, k, v])
    return [qkv, vo, moe] if config.num_hidden_layers == 3 else [attention, moe]


ARCHITECTURE = Architecture(
    model_types=["qwen2_moe"],
    stacks=[
        Stack(path="layers", blocks=blocks, depth="num_hidden_layers", stream="source", renames={})
    ],
    prefix="model",
    vllm=None,
)


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = ({"body": f"{number} " * 40} for number in range(9))
    Path("text.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "text.jsonl"


def typed(settings):
    """As on the command line, where the keys of a map have no quotes."""
    values = (re.sub(r'"([\w.*]+)":', r"\1:", json.dumps(value)) for value in settings.values())
    return [f"{key}={value}" for key, value in zip(settings, values, strict=True)]


def value_of(settings, key):
    for part in key.split("."):
        settings = settings[part]
    return settings


def test_the_whole_job_and_its_statistics(checkpoint, text):
    Path("rules.yaml").write_text(json.dumps(RULES))
    config = SmoothQuantConfig.from_yaml(path="rules.yaml")
    assert config == SmoothQuantConfig(**RULES)
    settings = {"export": True, "data.column": "body", "data.samples": 4, "evaluate.samples": 1}

    result = smooth(
        model=checkpoint("qwen2_moe"), output_dir="out", data=text, config=config, settings=settings
    )

    assert (result.model, result.quantized) == tuple(
        Path("out", n).resolve() for n in ("model", "quantized")
    )
    saved = json.loads(Path("out/summary.json").read_text())
    assert result.summary.items() <= saved.items()
    assert saved.keys() >= {
        "settings",
        "versions",
        "experts",
        "sites",
        "gate",
        "quality",
        "retries",
        "paths",
        "notes",
    }
    assert dict(dotted(saved)).keys() >= {
        "stages.search.seconds",
        "calibration.tokens",
        "calibration.reused",
    }
    assert "Quality:" in str(result)
    stats = load_stats(path="out")
    tap = stats["model.layers.1.mlp.down_proj.input"]
    assert (tap.tokens, tap.sequences) == (4 * 81, 4)
    vectors = (
        tap.absmax,
        tap.clipped,
        tap.ema,
        tap.mean_square,
        tap.later_absmax,
        tap.later_mean_square,
    )
    assert {(type(vector), vector.shape) for vector in vectors} == {(np.ndarray, (192,))}
    assert len(stats.table(limit=3).splitlines()) == 5 < len(str(stats).splitlines())


def test_a_module_in_memory_with_a_family_of_its_own():
    model, config = tiny.build("qwen2_moe"), SmoothQuantConfig(architecture=__file__)
    expected = tiny.logits(model)
    settings = {"quant": "int8_static", "search": "grid", "smooth.alpha": 0.5, "seed": 1}
    settings |= {"calibrate.rows": 32, "calibrate.expert_rows": 8}

    scales = smooth_module(
        module=model, batches=[tiny.token_ids()], config=config, settings=settings
    )

    assert isinstance(scales["model.layers.1.mlp.gate_proj:own"], torch.Tensor)
    tiny.assert_same_logits(model, expected)
    assert issubclass(GateError, SmoothError)


def test_attention_may_be_described_by_its_readers():
    model = tiny.build("qwen2_moe", num_hidden_layers=3)
    expected = tiny.logits(model)

    scales = smooth_module(model, [tiny.token_ids()], SmoothQuantConfig(architecture=__file__))

    assert scales["model.layers.2.self_attn:vo"].shape == (2 * 32,)
    tiny.assert_same_logits(model, expected)


def test_one_job_takes_every_setting_from_the_command_line(main, checkpoint, text):
    Path("rules.yaml").write_text("alpha: 0.1")
    output = main(
        f"model={checkpoint('qwen2_moe')}",
        "output_dir=out",
        "smooth.file=rules.yaml",
        *typed(IN_ONE_JOB),
    )

    assert "Quantized:" in output
    settings = json.loads(Path("out/summary.json").read_text())["settings"]
    assert {key: value_of(settings, key) for key in IN_ONE_JOB} == IN_ONE_JOB


def test_the_other_settings_and_options_reach_the_job(main, monkeypatch):
    seen = []
    monkeypatch.setattr("ray_smooth.api.run", seen.append)
    monkeypatch.setattr("ray_smooth.cli.selftest.self_test", seen.append)
    main(*typed(ALONE))
    assert {key: value_of(seen[0].model_dump(), key) for key in ALONE} == ALONE
    for key, options in OPTIONS.items():
        seen.clear()
        for option in options:
            main(f"{key}={option}")
        assert len({settings.model_dump_json() for settings in seen}) == len(options)


def test_this_file_uses_every_documented_name_and_setting():
    own = Path(__file__).read_text()
    for module in (ray_smooth, ray_smooth.architecture):
        assert [name for name in module.__all__ if not re.search(rf"\b{name}[(,]", own)] == []
    table = (command.ROOT / "docs/families.md").read_text()
    arguments = re.findall(r"\w+", " ".join(re.findall(r"^\| `\w+\((.*?)\)`", table, re.M)))
    for function in (smooth, smooth_module, load_stats):
        arguments += inspect.signature(function).parameters
    assert [name for name in arguments if f"{name}=" not in own] == []
    keys = set(keys_of(Settings)) - {"model", "output_dir", "engine.name", "search.mode"}
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert {key for key in leaves if ".per_module." not in key} <= {*IN_ONE_JOB, *ALONE}
