"""Each block's part of the loss, and raising modules until a target holds."""

import json
import shlex
import shutil
from collections import Counter

import pytest
import torch

from benchmarks import exports
from ray_smooth import SmoothError, SmoothQuantConfig, smooth_module
from ray_smooth.plan import experts
from ray_smooth.plan.names import block_of
from ray_smooth.plan.patterns import Patterns
from tests import stages, tiny
from tests.marks import in_ci
from tests.test_checkpoints import edited
from tests.test_evaluation import held_out
from tests.test_four_bits import assert_vllm_takes
from tests.test_unseen_text import words

FOUR_BITS = {"quant": "w4a16", "quant.group_size": 32, "data.samples": 6}
JUDGED = {"evaluate.samples": 4, "evaluate.length": 64, "write_model": False}
BLAMED = JUDGED | {"evaluate.sensitivity": True}
QUICK = ["llama", "gpt2", "mbart", "hy_v3"]
EVERY = in_ci(QUICK, tiny.FAMILIES)


def fixed_choice(scores, k, dim=-1, **_):
    """A top-k that follows no score. No gradient sees a token that tips to other experts."""
    lots = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0))
    indices = lots.argsort(dim).narrow(dim, 0, k).to(scores.device)
    return torch.return_types.topk((scores.gather(dim, indices), indices))


@pytest.mark.parametrize("name", EVERY)
def test_the_parts_add_up_to_the_divergence(name, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "topk", fixed_choice)
    monkeypatch.setattr(torch.Tensor, "topk", fixed_choice)
    # In int8, the tiny Cohere loses no more than float32's own noise.
    settings = BLAMED | {"evaluate.length": 256} | (FOUR_BITS if name == "cohere" else {})
    summary = stages.run(checkpoint(name), tmp_path, **settings).summary
    found, kl = summary["sensitivity"], summary["quality"]["smoothed"]["kl"]
    assert sum(found["shares"].values()) == pytest.approx(1)
    assert 0 < 0.8 * kl < found["kl"] < 1.3 * kl


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_blocks_name_is_a_pattern_that_covers_its_units_whole(name, checkpoint):
    job = stages.plan(checkpoint(name))
    patterns = Patterns(job.layout)
    for own in job.selection.units.values():
        (block,) = set(map(block_of, own))
        assert all(patterns.first((block,), p.modules) for p in own)


def test_each_part_is_that_of_autograd_on_the_whole_model(checkpoint, tmp_path):
    settings = FOUR_BITS | BLAMED | {"write_model": True, "export": True, "evaluate.length": 256}
    result = stages.run(checkpoint(), tmp_path, **settings)
    ids = held_out(stages.plan(checkpoint(), **settings))

    quantized, smoothed = exports.load_export(result.quantized)[0], tiny.load(result.model)
    expected = tiny.load(checkpoint())(ids).logits.softmax(-1).detach()
    found = quantized.requires_grad_()(ids).logits.log_softmax(-1)
    (-(expected * found).sum(-1).mean()).backward()
    parts = Counter()
    for name, w in quantized.named_parameters():
        if name.endswith("_proj.weight"):
            error = (w - smoothed.get_parameter(name)).detach()
            parts.update({name.rsplit(".", 2)[0]: float((w.grad * error).sum()) / 2})

    blocks = json.loads((tmp_path / "sensitivity.json").read_text())["blocks"]
    assert blocks == pytest.approx(dict(parts), abs=0.05 * parts.total())
    assert max(blocks.values()) > 0.3 * parts.total()


def test_rotation_and_taking_a_few_experts_at_a_time_keep_the_parts(
    checkpoint, tmp_path, monkeypatch
):
    settings = BLAMED | {"rotate": True, "evaluate.samples": 1}
    whole = stages.run(checkpoint("mixtral"), tmp_path, **settings).summary["sensitivity"]
    (tmp_path / "sensitivity.json").unlink()
    monkeypatch.setattr(experts, "WHOLE_ELEMENTS", 0)
    monkeypatch.setattr(experts, "GROUP_ELEMENTS", 1)
    grouped = stages.run(checkpoint("mixtral"), tmp_path, **settings).summary["sensitivity"]
    assert grouped["shares"] == pytest.approx(whole["shares"], abs=1e-3)
    assert all(whole["shares"].values())


def test_a_job_that_fails_its_limit_still_names_the_worst_blocks(checkpoint, tmp_path):
    settings = BLAMED | {"evaluate.samples": 1, "export": True}
    with pytest.raises(SmoothError, match=r"above evaluate\.max_kl.*sensitivity\.json lists"):
        stages.run(checkpoint(), tmp_path, **settings, **{"evaluate.max_kl": 1e-12})
    assert len(json.loads((tmp_path / "sensitivity.json").read_text())["blocks"]) == 4
    assert not (tmp_path / "quantized").exists()

    result = stages.run(checkpoint(), tmp_path, **settings, **{"evaluate.max_kl": 1})
    assert result.quantized
    assert result.summary["stages"]["sensitivity"]["reused"]


def test_the_printed_setting_keeps_the_users_rules_and_lowers_the_loss(
    main, checkpoint, in_process, tmp_path
):
    settings = stages.SMALL | FOUR_BITS | BLAMED | {"model": checkpoint(), "output_dir": "out"}
    common = [f"{key}={value}" for key, value in settings.items()]

    def summary(setting):
        assert "To leave those unquantized" in main(*common, "export=false", setting)
        return json.loads((tmp_path / "out/summary.json").read_text())

    first = summary("quant.ignore=['*.[o]_proj']")
    second = summary(*shlex.split(first["sensitivity"]["setting"]))
    assert second["settings"]["quant"]["ignore"] == ["*.[o]_proj", *first["sensitivity"]["worst"]]
    assert second["quality"]["smoothed"]["kl"] < 0.8 * first["quality"]["smoothed"]["kl"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(words(2000, 0))
    return FOUR_BITS | JUDGED | {"data.path": path}


@pytest.fixture(scope="module")
def plain(checkpoint, text, tmp_path_factory):
    """The folder of a run whose target raises nothing, and its divergence."""
    folder = tmp_path_factory.mktemp("plain")
    result = stages.run(checkpoint(), folder, **text, **{"quant.target_kl": 100.0})
    assert "no module raised" in str(result)
    return folder, result.summary["quality"]["smoothed"]["kl"]


@pytest.mark.parametrize("share", in_ci([0.6], [0.05]))
def test_a_target_holds_in_the_export_without_new_scales_or_levels(
    share, checkpoint, text, plain, tmp_path
):
    out, target = shutil.copytree(plain[0], tmp_path / "out"), share * plain[1]
    settings, workers = text | {"quant.target_kl": target, "export": True}, stages.InProcess()

    result = stages.run(checkpoint(), out, workers=workers, **settings)

    assert not [n for n in workers.ran if n.startswith(("calibrate", "search", "round"))]
    ids = held_out(stages.plan(checkpoint(), **settings))
    with torch.no_grad():
        p, q = (tiny.load(f)(ids).logits.log_softmax(-1) for f in (checkpoint(), result.quantized))
    kl = result.summary["quality"]["smoothed"]["kl"]
    assert float((p.exp() * (p - q)).sum(-1).mean()) == pytest.approx(kl, 0.1)
    assert 0.2 * target < kl <= target
    assert 5 < result.summary["size"]["bits_per_linear_weight"] < 32
    again = stages.InProcess()
    stages.run(checkpoint(), out, workers=again, **settings)
    earlier = stages.run(checkpoint(), out, workers=again, stage="search", **settings)
    assert again.ran == []
    assert earlier.summary["size"] == result.summary["size"]
    with pytest.raises(SmoothError, match=r"other settings \(changed: quant.target_kl\)"):
        stages.run(checkpoint(), out, **settings | {"quant.target_kl": 2 * target})


def test_a_target_that_cannot_be_met_gives_a_figure_that_can(checkpoint, text, plain, tmp_path):
    out = shutil.copytree(plain[0], tmp_path / "out")
    with pytest.raises(SmoothError, match="cannot be met") as error:
        stages.run(checkpoint(), out, **text, export=True, **{"quant.target_kl": 1e-12})
    assert not (out / "quantized").exists()

    best = float(str(error.value).partition("divergence is ")[2].partition(",")[0])
    result = stages.run(checkpoint(), out, **text, **{"quant.target_kl": 1.01 * best})
    assert result.summary["quality"]["smoothed"]["kl"] <= 1.01 * best < 0.05 * plain[1]


def test_a_choice_that_misses_on_the_held_out_text_is_raised_further_and_says_so(
    checkpoint, text, plain, tmp_path, monkeypatch
):
    monkeypatch.setattr("ray_smooth.stages.choosing._WIDEST_MARGIN", 0.3)
    out, target = shutil.copytree(plain[0], tmp_path / "out"), 0.5 * plain[1]
    result = stages.run(checkpoint(), out, **text, **{"quant.target_kl": target})
    summary = result.summary
    assert summary["quality"]["smoothed"]["kl"] <= target < summary["target"]["first_kl"]
    assert "has had a part in the choice" in str(result)


def test_the_three_texts_of_a_target_share_no_sequence(checkpoint, text):
    job = stages.plan(checkpoint(), **text, **{"quant.target_kl": 1.0})
    texts = [*job.texts.for_target, job.held_out]
    assert len({ids.tobytes() for one in texts for ids in one.predicted}) == 3 * 8


def test_a_target_needs_text_and_an_evaluation(checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text(words(160, 0))
    target = {"quant.target_kl": 1.0, "evaluate.samples": 4}
    short = {"evaluate.path": tmp_path / "text.txt", "evaluate.length": 64}
    assert "wants 24 held-out" in str(stages.plan(checkpoint(), **target, **short).notes)
    with pytest.raises(SmoothError, match=r"text gives 4. Set evaluate.path"):
        stages.plan(checkpoint(), **target)
    with pytest.raises(SmoothError, match="target_kl needs an evaluation"):
        stages.plan(checkpoint(), **target | {"evaluate.samples": 0})
    with pytest.raises(SmoothError, match="needs smooth"):
        smooth_module(tiny.build("llama"), [tiny.token_ids()], settings={"quant.target_kl": 1.0})


def test_a_target_that_leaves_the_experts_unlike_warns_of_transformers(checkpoint, text, tmp_path):
    settings = text | {"quant.ignore": ["*.self_attn"], "export": True, "quant.target_kl": 1e-12}
    # With the model's own flat predictions, the least loss would be under float32's rounding.
    source = edited(checkpoint("mixtral"), tmp_path / "in", lambda t: t["lm_head.weight"].mul_(50))
    with pytest.raises(SmoothError, match="cannot be met") as error:
        stages.run(source, tmp_path / "out", **settings)
    best = float(str(error.value).partition("divergence is ")[2].partition(",")[0])
    result = stages.run(source, tmp_path / "out", **settings | {"quant.target_kl": 1.01 * best})
    assert "Its layers' experts differ in scheme" in str(result)


def test_the_printed_setting_never_names_llama_4s_experts(checkpoint, tmp_path):
    settings = BLAMED | {"quant.ignore": ["*.self_attn", "*.shared_expert"]}
    found = stages.run(checkpoint("llama4_text"), tmp_path, **settings).summary["sensitivity"]
    assert (len(found["shares"]), found["worst"]) == (2, [])


@pytest.mark.matrix
def test_vllm_takes_the_raised_exports(checkpoint, text, tmp_path):
    runs = []
    for name, quant in (("qwen2_moe", "nvfp4"), ("hy_v3", "w4a16"), ("deepseek_v3", "nvfp4a16")):
        model = checkpoint(name, "bfloat16", **tiny.REAL_LATENT if "deepseek" in name else {})
        settings = text | {"quant": quant, "stage": "all"}
        plain = stages.run(model, tmp_path / name, SmoothQuantConfig(alpha=0.5), **settings)
        target = 0.7 * plain.summary["quality"]["smoothed"]["kl"]
        runs.append((model, settings | {"quant.target_kl": target}))
    assert_vllm_takes(runs, tmp_path)
