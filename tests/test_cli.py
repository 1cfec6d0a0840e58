"""The command line up to the point where Ray would start."""

import json
import shutil

import pytest
import ray

from ray_smooth.cli import main as cli
from ray_smooth.settings.schema import Settings, compose
from ray_smooth.settings.validation import keys_of
from tests import command, stages, tiny
from tests.test_checkpoints import edit_json


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=/no/such/folder"], "there is no such folder"),
        (["model=null"], "model="),
        (["output_dir=null"], "output_dir="),
        (["smooth.alpha=5"], "smooth.alpha=5 is not valid: use auto, a number from 0 to 1"),
        (["smooth.alhpa=0.5"], "Unknown setting smooth.alhpa. Nearest: smooth.alpha"),
        (["+smooth.alhpa=0.5"], "Unknown setting smooth.alhpa. Nearest: smooth.alpha"),
        (["+alhpa=1"], "Unknown setting alhpa"),
        (["engine=vlm"], "engine=vlm is not valid. Choose from: auto, transformers, vllm"),
        (["stage=serve"], "stage='serve' is not valid"),
        (["search.min=0.9", "search.max=0.1"], "min must not exceed max"),
        (["calibrate.percentile=100"], "calibrate.percentile=100 is not valid"),
        (
            ["engine.tensor_parallel_size=3"],
            "does not divide the model's 4 attention heads. Use one of: 1, 2, 4.",
        ),
        (["engine=transformers", "engine.tensor_parallel_size=2"], "takes no tensor_parallel_size"),
        (["engine.vllm_args={enable_prefix_caching:true}"], "remove enable_prefix_caching"),
        (["engine.vllm_args={enable_expert_parallel:true}"], "expert parallelism is not supported"),
        (["+experiment=hy4"], "experiment=hy4 is not valid. Choose from: hy3"),
        (["evaluate.max_kl=0.1", "evaluate.samples=0"], "max_kl needs an evaluation"),
        (["data.path=missing.txt"], "no such file"),
        (["stats=missing"], "holds no finished statistics"),
        (["smooth.include=[model.layer.0]"], "matches no module"),
        (["smooth.include=[a"], "Write settings as key=value"),
    ],
)
def test_bad_settings_get_one_message_before_ray_starts(arguments, message, main, checkpoint):
    result = main(f"model={checkpoint()}", "output_dir=out", *arguments)
    assert result.startswith("Error: ")
    assert message in result


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "novel"}, "Unknown architecture 'novel'"),
        (
            {"quantization_config": {"quant_method": "fp8", "transform_config": 1}},
            "already quantized",
        ),
    ],
)
def test_a_model_that_cannot_be_smoothed_is_refused(changes, message, main, checkpoint, tmp_path):
    edit_json(shutil.copytree(checkpoint(), tmp_path / "m") / "config.json", **changes)
    assert message in main("model=m", "output_dir=out")


@pytest.mark.parametrize(("model", "output"), [("m", "m"), ("m", "m/out"), ("out/model", "out")])
def test_the_output_cannot_overlap_the_input(model, output, main, checkpoint, tmp_path):
    shutil.copytree(checkpoint(), tmp_path / model)
    assert "overlaps the model" in main(f"model={model}", f"output_dir={output}", "overwrite=true")


@pytest.mark.parametrize("folder", ["model", "stats"])
def test_a_folder_of_the_users_own_is_not_replaced(folder, main, checkpoint, tmp_path):
    (tmp_path / "out" / folder).mkdir(parents=True)
    (tmp_path / "out" / folder / "mine.txt").touch()
    assert "no record of writing it" in main(
        f"model={checkpoint()}", "output_dir=out", "overwrite=true"
    )
    assert (tmp_path / "out" / folder / "mine.txt").exists()


def test_a_refusal_has_a_failing_status_and_no_traceback(tmp_path):
    done = command.run("model=nobody/no-such-model", f"output_dir={tmp_path}")
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: model=nobody/no-such-model is not a folder")


@pytest.mark.parametrize(
    "rules",
    [
        "+smooth.per_module={model.layers.1.*:{alpha:0.6,appliers:[qk,down]}}",
        "smooth.per_module=[{match:'model.layers.[1-3]',alpha:0.6,appliers:[qk,down]}]",
        "smooth.file=rules.yaml",
    ],
)
def test_the_plan_shows_the_sites_their_rules_and_the_needs(rules, main, checkpoint, tmp_path):
    (tmp_path / "rules.yaml").write_text(
        "per_module:\n  layers.1: {alpha: 0.6, appliers: [qk, down]}"
    )
    text = main(
        f"model={checkpoint()}",
        "output_dir=out",
        "stage=plan",
        "smooth.only_appliers=[vo]",
        "smooth.alpha={vo:0.4}",
        rules,
    )

    plan = json.loads((tmp_path / "out/plan.json").read_text())
    assert [(entry["site"], entry["alpha"]) for entry in plan["applied"]] == [
        ("model.layers.0.self_attn:vo", 0.4),
        ("model.layers.1.self_attn:qk", 0.6),
        ("model.layers.1.mlp:down", 0.6),
    ]
    for part in (
        "3 sites to smooth",
        "per_module[",
        "not listed in only_appliers",
        "for sampled rows",
    ):
        assert part in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "rules.yaml"]


@pytest.mark.parametrize(
    "overrides",
    [{}, {"engine": "vllm", "quant": "fp8_block", "search": "act_first", "search.steps": 3}],
)
def test_python_and_the_command_line_compose_the_same_settings(overrides, main, monkeypatch):
    seen = []
    monkeypatch.setattr(cli.api, "run", seen.append)
    main(*(f"{key}={value}" for key, value in overrides.items()))
    assert seen == [compose(overrides)]


def test_each_run_of_a_sweep_has_its_own_folder(main, checkpoint, tmp_path):
    main("-m", f"model={checkpoint()}", "output_dir=out", "stage=plan", "smooth.alpha=0.4,auto")
    plans = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("out/*/plan.json"))]
    assert [plan["applied"][0]["alpha"] for plan in plans] == [0.4, "auto"]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_adapter_is_refused(main, checkpoint, tmp_path):
    (shutil.copytree(checkpoint(), tmp_path / "m") / "adapter_config.json").touch()
    assert "Merge it into the model" in main("model=m", "output_dir=out")


def test_a_model_without_a_language_head_calibrates_on_transformers(checkpoint, tmp_path):
    source = tiny.save(tiny.build("llama").model, tmp_path)
    engines = [stages.plan(f, engine="auto").engine().name for f in (checkpoint(), source)]
    assert engines == ["vllm", "transformers"]


def test_help_and_version():
    assert "output_dir=out" in command.succeed("--help").stdout
    assert command.succeed("--version").stdout.startswith("ray-smooth 0.")


def test_the_manual_explains_every_setting():
    manual = "".join(
        (command.ROOT / "docs" / page).read_text() for page in ("settings.md", "rules.md")
    )
    keys = set(keys_of(Settings)) - {"engine.name", "search.mode"}
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    spelt = {key.removeprefix("smooth.").removeprefix("per_module.") for key in leaves}
    assert [key for key in spelt if f"`{key}`" not in manual] == []


def test_the_hy3_experiment_has_the_settings_of_both_phases(main, monkeypatch):
    seen = []
    monkeypatch.setattr(cli.api, "run", seen.append)
    main("+experiment=hy3", "smooth.alpha.down=0.6")
    expected = {"engine": "vllm", "engine.tensor_parallel_size": 16, "quant": "fp8_static"}
    expected |= {"data.samples": 512, "data.length": 16384, "evaluate.samples": 0}
    expected |= {"search": "grid", "search.min": 0.3, "search.steps": 8}
    expected |= {
        "smooth.only_appliers": ["down"],
        "smooth.alpha": {"qk": 0.6, "vo": 0.5, "down": 0.6},
    }
    assert seen == [compose(expected)]


def test_the_self_test_passes_on_a_dense_model_and_a_mixture(main, in_process, tmp_path):
    dense, mixture, verdict = main(
        "self_test=true", "engine=transformers", "output_dir=o"
    ).splitlines()
    assert dense.startswith("dense: transformers at tensor parallel 1 matches")
    assert "NOT tested in vLLM" in dense
    assert (mixture[:4], verdict) == ("MoE:", "The self-test passed.")
    assert not list((tmp_path / "o").iterdir())
