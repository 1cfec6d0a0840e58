"""Jobs with 4-bit or mixed schemes: the round stage, its levels, and the gate on the export."""

import pickle
import random
import re
import shutil

import pytest
import torch
from compressed_tensors import compressors

from benchmarks.divergence import Judge
from ray_smooth import GateError, SmoothError, SmoothQuantConfig, smooth_module
from ray_smooth.checkpoint import shards
from ray_smooth.export import ranges
from ray_smooth.numbers.formats import NumberFormat
from ray_smooth.numbers.steps import Fp8UnderGlobalScale
from ray_smooth.plan import experts
from ray_smooth.run.saved import Saved
from ray_smooth.smoothing import results
from ray_smooth.stats import store
from ray_smooth.streaming.model import StreamedModel
from tests import stages, tiny
from tests.command import contents
from tests.marks import slow_matrix
from tests.test_evaluation import held_out
from tests.test_expert_forms import FORMS
from tests.test_export import config_of, figures, load_export
from tests.test_reuse import disturb, redone
from tests.vllm_parameters import loaded_parameters

SETTINGS = {"export": True, "quant.group_size": 32, "stage": "convert", "data.samples": 6}
JUDGED = SETTINGS | {"evaluate.samples": 4, "evaluate.length": 128, "evaluate.max_kl": 10.0}
PRESETS = ["w4a16", "w4a8", "nvfp4", "nvfp4a16", "nvfp4_experts"]


def divergence(result, variant="smoothed"):
    return result.summary["quality"][variant]["kl"]


@pytest.mark.parametrize(
    ("name", "quant"),
    [*(("qwen2_moe", preset) for preset in PRESETS), ("granitemoe", "nvfp4_experts")],
)
@torch.no_grad()
def test_an_exported_mixture_has_the_divergence_of_its_evaluation(
    name, quant, checkpoint, tmp_path
):
    source = checkpoint(name)
    result = stages.run(source, tmp_path, quant=quant, **JUDGED)
    ids = held_out(stages.plan(source, **JUDGED))
    (found,) = Judge(source, None, {"text": ids})(result.quantized, False).values()
    # The judge rounds int8 activations to 255 levels, and the evaluation to 256.
    assert found == pytest.approx(divergence(result), rel=0.15 if quant == "w4a8" else 0.05)
    assert found < 0.95 * divergence(result, "quantized")


def test_transformers_runs_int4_experts_as_the_evaluation_does(checkpoint, tmp_path):
    source = checkpoint("qwen2_moe")
    result = stages.run(source, tmp_path, **JUDGED, quant="w4a16")
    model = load_export(result.quantized)
    found = figures(source, model, held_out(stages.plan(source, **JUDGED)))
    assert found["kl"] == pytest.approx(divergence(result), rel=0.005)


@pytest.mark.parametrize("quant", ["w4a16", "nvfp4a16", "int8_dynamic"])
def test_gptq_beats_nearest(quant, checkpoint, tmp_path):
    """In so small a model, the noise of FP4 activations would hide what the weights gain."""
    nearest, gptq = (
        stages.run(checkpoint(), tmp_path / way, quant=quant, **JUDGED, **{"quant.rounding": way})
        for way in ("nearest", "gptq")
    )
    assert divergence(gptq) < 0.9 * divergence(nearest)
    assert "rounded with GPTQ" in str(gptq)
    assert (tmp_path / "nearest/levels").exists() == (quant != "int8_dynamic")


@pytest.mark.parametrize("name", ["gpt2", "bloom", "mbart", "cohere", "hy_v3", "gemma3"])
def test_other_layouts_are_rounded_and_evaluated(name, checkpoint, tmp_path):
    ragged = {"export": False, "write_model": False, "quant.group_size": 48}
    result = stages.run(checkpoint(name, "bfloat16"), tmp_path, quant="w4a16", **JUDGED | ragged)
    assert divergence(result) < 0.8 * divergence(result, "quantized")


def test_the_later_pattern_wins_and_each_site_is_searched_for_its_own_scheme(checkpoint, tmp_path):
    rules = {"*": "w4a16", "*.mlp": "int8_dynamic", "layers.1.mlp": None}
    settings = SETTINGS | {"quant": "fp8_dynamic", "quant.per_module": rules}
    result = stages.run(checkpoint(), tmp_path, **settings)

    found = tiny.tensors(result.quantized)
    assert found["model.layers.1.self_attn.k_proj.weight_packed"].dtype == torch.int32
    assert found["model.layers.0.mlp.up_proj.weight"].dtype == torch.int8
    assert found["model.layers.1.mlp.up_proj.weight"].dtype == torch.float32
    assert config_of(tmp_path)["format"] == "mixed-precision"
    assert [entry["modules"] for entry in result.summary["schemes"]] == [8, 3]
    mixed = smooth_module(
        tiny.load(checkpoint()),
        [tiny.token_ids()],
        settings={"quant": "fp8_dynamic", "quant.per_module": rules},
    )
    for site, quant in (("self_attn:vo", "w4a16"), ("mlp:down", "int8_dynamic")):
        alone = smooth_module(
            tiny.load(checkpoint()), [tiny.token_ids()], settings={"quant": quant}
        )
        torch.testing.assert_close(
            *(scales[f"model.layers.0.{site}"] for scales in (mixed, alone)), rtol=1e-3, atol=0
        )


def test_fused_matrices_and_a_layers_experts_share_their_global_scales(checkpoint, tmp_path):
    found = tiny.tensors(
        stages.run(checkpoint("qwen3_moe"), tmp_path, quant="nvfp4", **SETTINGS).quantized
    )

    def distinct(key, modules):
        return len({found[f"model.layers.1.{m}.{key}_global_scale"].item() for m in modules})

    gates = [f"mlp.experts.{expert}.gate_proj" for expert in range(4)]
    assert distinct("weight", [f"self_attn.{x}_proj" for x in "qkv"]) == 1
    assert distinct("weight", [gates[2], gates[2].replace("gate", "up")]) == 1
    assert distinct("weight", gates) > 1
    assert distinct("input", [name.replace("gate", "down") for name in gates]) == 1


def swap_nibbles(monkeypatch):
    def swapped(pack):
        def packed(levels, *bits, **axis):
            levels = levels.clone()
            levels[0] = levels[0].view(-1, 2).flip(1).flatten()
            return pack(levels, *bits, **axis)

        return packed

    for name in ("pack_fp4_to_uint8", "pack_to_int32"):
        monkeypatch.setattr(compressors, name, swapped(getattr(compressors, name)))


def spoil(owner, method, key, change):
    def patch(monkeypatch):
        right = getattr(owner, method)

        def wrong(*args):
            stored = right(*args)
            return stored | {key: change(stored[key])}

        monkeypatch.setattr(owner, method, wrong)

    return patch


def transposed(x):
    return x.T.contiguous().view(x.shape)


@pytest.mark.parametrize(
    ("quant", "fault"),
    [
        ("nvfp4", swap_nibbles),
        ("w4a16", swap_nibbles),
        ("nvfp4", spoil(NumberFormat, "pack", "weight_global_scale", lambda x: x * 1.01)),
        (
            "nvfp4",
            spoil(Fp8UnderGlobalScale, "pack_input", "input_global_scale", torch.reciprocal),
        ),
        ("nvfp4", spoil(NumberFormat, "pack", "weight_scale", transposed)),
        ("mxfp4", spoil(NumberFormat, "pack", "weight_scale", lambda x: x + 1)),
        ("w4a16_asym", spoil(NumberFormat, "pack", "weight_zero_point", transposed)),
        ("w4a8", spoil(NumberFormat, "pack", "weight_scale", transposed)),
        (
            "int8_dynamic",
            spoil(NumberFormat, "pack", "weight_scale", lambda x: x.flip(0)),
        ),
    ],
)
def test_a_wrong_encoding_fails_the_gate(quant, fault, checkpoint, tmp_path, monkeypatch):
    """Each is made alike every time, so comparing bytes with a second encoding would pass it."""
    assert stages.run(checkpoint(), tmp_path / "right", quant=quant, **SETTINGS).quantized
    fault(monkeypatch)
    with pytest.raises(GateError, match="compressed-tensors decodes the exported"):
        stages.run(checkpoint(), tmp_path / "wrong", quant=quant, **SETTINGS)
    assert not list((tmp_path / "wrong").rglob("config.json"))


def test_an_interrupted_round_goes_on_to_the_same_bytes(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_smooth.plan.sizes.ROUNDED_ELEMENTS", 50_000)
    monkeypatch.setattr("ray_smooth.smoothing.batches._SHARD_LAYERS", 1)
    source, settings = checkpoint("granitemoe"), SETTINGS | {"quant": "nvfp4"}
    first, second = stages.Killed("search, round model.layers.1"), stages.InProcess()
    with pytest.raises(KeyboardInterrupt):
        stages.run(source, tmp_path / "out", workers=first, **settings)
    resumed = stages.run(source, tmp_path / "out", workers=second, **settings)

    rounded = [name for name in first.ran + second.ran if name.startswith("round")]
    assert rounded == ["round model.layers.0", "round model.layers.1"]
    assert (tmp_path / "out/levels/model.layers.0.experts.0-1.safetensors").exists()
    undisturbed = stages.run(source, tmp_path / "undisturbed", **settings)
    assert contents(resumed.quantized) == contents(undisturbed.quantized)


@pytest.fixture(scope="module")
def finished(checkpoint, tmp_path_factory):
    folder, source = (
        tmp_path_factory.mktemp("four"),
        checkpoint(hidden_size=32, intermediate_size=64),
    )
    settings = JUDGED | {"quant": "w4a16", "evaluate.samples": 1}
    assert redone(stages.run(source, folder, **settings | {"stage": "round"}))[-1] == "round"
    assert redone(stages.run(source, folder, **settings)) == ["evaluate", "convert"]
    return folder, lambda out, **more: stages.run(source, out, **settings | more)


def test_the_levels_are_made_again_only_if_something_reads_them(finished, tmp_path):
    (folder, run), out = finished, shutil.copytree(finished[0], tmp_path / "out")
    shutil.rmtree(out / "levels")
    assert redone(run(out)) == []
    shutil.rmtree(out / "quantized")
    assert redone(run(out)) == ["round", "convert"]
    assert contents(out / "quantized") == contents(folder / "quantized")
    with pytest.raises(SmoothError, match=r"changed: quant\.rounding"):
        run(out, **{"quant.rounding": "nearest"})
    assert redone(run(out, overwrite=True, **{"quant.rounding": "nearest"})) == [
        "round",
        "evaluate",
        "convert",
    ]


@pytest.mark.parametrize("seed", range(9))
def test_damaged_levels_are_never_exported(seed, finished, tmp_path):
    (folder, run), out = finished, shutil.copytree(finished[0], tmp_path / "out")
    shutil.rmtree(out / "quantized")
    target = sorted((out / "levels").iterdir())[seed % 3]
    if disturb(target, random.Random(seed)) == "remove" and target.suffix == ".json":
        with pytest.raises(SmoothError, match="no record of writing it"):
            run(out)
        return
    assert contents(run(out).quantized) == contents(folder / "quantized")


def test_modules_without_sampled_rows_go_to_nearest_with_a_note(checkpoint, tmp_path):
    sparse = {"calibrate.expert_rows": 0, "calibrate.attention": False}
    result = stages.run(checkpoint("mixtral"), tmp_path, quant="w4a16", **JUDGED, **sparse)
    assert "have none for 14 modules, such as model.layers.0.self_attn.o_proj" in str(result)
    assert divergence(result) < divergence(result, "quantized")


def test_gptq_samples_more_rows_unless_told_otherwise(checkpoint):
    def rows(**settings):
        return stages.plan(
            checkpoint(), **{"calibrate.rows": None} | settings
        ).settings.calibrate.rows

    assert (rows(), rows(quant="nvfp4"), rows(quant="nvfp4", **{"calibrate.rows": 9})) == (
        2048,
        4096,
        9,
    )


def test_another_rounding_needs_no_second_calibration(checkpoint, tmp_path):
    def run(**more):
        return stages.run(checkpoint(), tmp_path, **SETTINGS | {"calibrate.rows": None} | more)

    run(export=False)
    result = run(overwrite=True, **{"quant.rounding": "gptq"})
    assert redone(result) == ["round", "convert"]
    assert "2,048 rows of each tap, and a fresh run would take 4,096" in result.summary["notes"][-1]
    other = run(overwrite=True, seed=1, **{"quant.rounding": "gptq"})
    assert other.summary["settings"]["calibrate"]["rows"] == 4096
    assert "calibrate" not in redone(run(overwrite=True, seed=1))


def test_a_kill_just_after_the_levels_are_published_blocks_no_later_run(
    checkpoint, tmp_path, monkeypatch
):
    def killed(stage):
        raise KeyboardInterrupt

    settings = SETTINGS | {"quant": "w4a16", "stage": "round"}
    with monkeypatch.context() as patch:
        stages.run(checkpoint(), tmp_path, **settings | {"stage": "search"})
        patch.setattr(Saved, "look_again", killed)
        with pytest.raises(KeyboardInterrupt):
            stages.run(checkpoint(), tmp_path, **settings)
    expected = contents(tmp_path / "levels")
    shutil.rmtree(tmp_path / "levels")
    stages.run(checkpoint(), tmp_path, **settings)
    assert contents(tmp_path / "levels") == expected


def test_a_deeper_model_makes_more_tasks_and_no_larger_ones(checkpoint, tmp_path, monkeypatch):
    def largest(layers):
        sizes = {}

        class Watching(stages.InProcess):
            def before(self, task):
                kind = task.name.split()[0].strip(",")
                sizes[kind] = max(sizes.get(kind, 0), len(pickle.dumps(task)))

        source = tiny.save(tiny.build("mixtral", num_hidden_layers=layers), tmp_path / str(layers))
        stages.run(source, tmp_path / f"out{layers}", workers=Watching(), **SETTINGS, quant="nvfp4")
        return sizes

    monkeypatch.setattr(shards, "_MAX_PIECE_BYTES", 1)
    shallow, deep = largest(4), largest(8)
    for kind in ("search", "convert"):
        assert deep[kind] < 1.05 * shallow[kind]
    assert deep["verify"] > 1.5 * shallow["verify"]  # which takes a whole file


def test_no_task_parses_the_lists_of_all_the_sites_and_taps(checkpoint, tmp_path, monkeypatch):
    class Watching(stages.InProcess):
        def walk(self, route, pool, done):
            tasks = route()
            with monkeypatch.context() as patch:
                patch.delattr(results.SavedFolds, "open")
                patch.delattr(results, "safe_open")
                patch.delattr(store, "load_record")
                patch.delattr(ranges, "read_column")
                super().walk(lambda: tasks, pool, done)

    workers, settings = Watching(), JUDGED | {"quant": "nvfp4"}
    stages.run(checkpoint("mixtral"), tmp_path, workers=workers, **settings)
    kinds = {name.split()[0] for name in workers.ran}
    assert kinds >= {"search", "round", "evaluate", "convert", "check"}


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
@pytest.mark.parametrize(
    "quant", [{"quant": "nvfp4"}, {"quant": "fp8_static", "quant.kv_cache": "fp8"}], ids=str
)
def test_an_export_in_many_pieces_has_the_same_bytes(
    name, quant, checkpoint, tmp_path, monkeypatch
):
    stages.run(checkpoint(name), tmp_path / "one", **SETTINGS | quant)
    monkeypatch.setattr(shards, "_MAX_PIECE_BYTES", 1)
    stages.run(checkpoint(name), tmp_path / "many", **SETTINGS | quant)

    for result in ("model", "quantized"):
        one, many = (tmp_path / run / result / "model.safetensors" for run in ("one", "many"))
        assert one.read_bytes() == many.read_bytes()


@pytest.mark.parametrize(
    ("quant", "warning"), [("w4a8", "only on Arm"), ("nvfp4", "ignores the global"), ("w4a16", "")]
)
def test_the_plan_names_the_loaders_that_cannot_take_the_experts(quant, warning, checkpoint):
    notes = stages.plan(checkpoint("mixtral"), **SETTINGS, **{"quant.experts": quant}).notes
    found = [note for note in notes if "vLLM" in note]
    assert [warning in note for note in found] == ([True] if warning else [])


def test_levels_that_could_not_be_exported_are_refused_before_calibration(checkpoint):
    with pytest.raises(SmoothError, match=r"Set quant\.group_size=32"):
        stages.plan(checkpoint(), quant="w4a16", stage="round", **{"quant.group_size": 48})


@pytest.mark.parametrize(
    "name",
    [
        "granitemoe",
        "hy_v3",
        "gpt_oss",
        *slow_matrix("qwen2_moe", "mixtral", "glm4_moe", *FORMS[1:]),
    ],
)
def test_taking_a_few_experts_at_a_time_changes_no_figure(name, checkpoint, tmp_path, monkeypatch):
    settings = JUDGED | {"quant": "w4a8", "evaluate.samples": 1, "export": False}
    settings["quant.experts"] = "w4a8"
    whole = stages.run(checkpoint(name), tmp_path / "whole", **settings).summary
    monkeypatch.setattr(experts, "WHOLE_ELEMENTS", 0)
    monkeypatch.setattr(experts, "GROUP_ELEMENTS", 1)
    counts, build = set(), StreamedModel._build

    def watched(model, layer, tensors, count=None):
        counts.update([count] if layer.experts else [])
        return build(model, layer, tensors, count)

    monkeypatch.setattr(StreamedModel, "_build", watched)
    grouped = stages.run(checkpoint(name), tmp_path / "grouped", **settings).summary

    assert set() < counts <= {2, 3}
    for variant in ("original", "quantized", "smoothed"):
        assert grouped["quality"][variant] == pytest.approx(whole["quality"][variant], rel=0.02)
    assert grouped["quality"]["original"] == pytest.approx(whole["quality"]["original"], rel=1e-5)
    assert 0 < grouped["whole_model"]["error"] < 1e-5


@pytest.mark.slow
@pytest.mark.matrix
def test_each_export_fills_the_parameters_of_vllms_scheme_classes(checkpoint, tmp_path):
    source = checkpoint("qwen2_moe", "bfloat16")
    cases = [{"quant": preset} for preset in PRESETS]
    rules = {"layers.0": "nvfp4", "*.o_proj": "w4a8", "layers.1.self_attn.[qkv]_proj": None}
    cases.append({"quant": "w4a16", "quant.per_module": rules})
    runs = [(source, case) for case in cases]
    for name in ("granitemoe", "mixtral", "hy_v3", "qwen3_next"):  # vLLM renames or fuses modules
        runs.append((checkpoint(name, "bfloat16"), {"quant": "nvfp4_experts"}))
    runs.append(
        (checkpoint("deepseek_v3", "bfloat16", **tiny.REAL_LATENT), {"quant": "nvfp4_experts"})
    )
    assert_vllm_takes(runs, tmp_path)


@pytest.mark.matrix
def test_each_form_of_experts_fills_vllms_parameters(checkpoint, tmp_path):
    runs = [(checkpoint(name, "bfloat16"), {"quant": "nvfp4_experts"}) for name in FORMS[1:]]
    assert_vllm_takes(runs, tmp_path)


def assert_vllm_takes(runs, tmp_path):
    """Each model's export fills vLLM's class, and that class has a module for every tap."""
    config = SmoothQuantConfig(alpha=0.5)
    folders = [
        stages.run(model, tmp_path / str(number), config, **SETTINGS | case).quantized
        for number, (model, case) in enumerate(runs)
    ]
    loaded = loaded_parameters(folders)
    for (model, case), folder, (filled, empty, modules, _) in zip(
        runs, folders, loaded, strict=True
    ):
        for tap in stages.plan(model).plan.taps:
            assert f"model.layers.{tap.layer.index}.{tap.vllm.module}" in modules
        stored = {re.sub("^backbone", "model", n): x for n, x in tiny.tensors(folder).items()}
        # The KV cache, and experts without rounded inputs, have parameters that need no values.
        optional = r"\.(mla_)?attn\._?([qkv]|prob)_(scale|zero_point)$"
        optional += "|experts.*input_global_scale" if "a16" in str(case) else ""
        assert not [name for name in empty if not re.search(optional, name)], case
        compared = set()
        for name, tensor in stored.items():
            if (
                name.endswith("shared_expert.down_proj." + name.rpartition(".")[2])
                or ".o_proj." in name
            ):
                found = filled[name]
            elif expert := re.fullmatch(r"(.*\.\d+\.).*experts\.3\.(?:down_proj|w2)\.(\w+)", name):
                block, key = expert.groups()
                (found,) = (
                    x[3]
                    for n, x in filled.items()
                    if n.startswith(block) and n.endswith(f"w2_{key}")
                )
            else:
                continue
            compared.add("expert" if ".experts." in name else "dense")
            if not name.endswith("weight_shape"):
                assert found.dtype == tensor.dtype, name
                assert any(
                    x.shape == tensor.shape and torch.equal(x.float(), tensor.float())
                    for x in (torch.atleast_1d(found), torch.atleast_2d(found).T)
                ), name
        is_mixture = any(tap.expert is not None for tap in stages.plan(model).plan.taps)
        assert compared == ({"expert", "dense"} if is_mixture else {"dense"})
