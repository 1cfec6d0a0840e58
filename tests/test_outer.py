"""`quant.per_module` outside the stacks: the head, the embedding, towers and prediction layers."""

import json

import pytest
import torch

from benchmarks.divergence import Judge
from ray_smooth import SmoothError
from tests import stages, tiny
from tests.test_checkpoints import edited
from tests.test_evaluation import held_out
from tests.test_export import figures, load_export
from tests.test_four_bits import JUDGED, SETTINGS, divergence
from tests.test_servers import config_of, covers, planned
from tests.test_unseen_text import words

HEAD, EMBEDDING = "lm_head", "model.embed_tokens"


def run(source, folder, rules, quant="w8a16", **settings):
    chosen = {"quant": quant, "quant.per_module": rules, "quant.rounding": "auto"}
    return stages.run(source, folder, **JUDGED | chosen | settings)


@pytest.mark.parametrize(
    ("name", "rules", "settings"),
    [
        ("llama", {HEAD: "w4a16", "embed_tokens": "w8a16"}, {}),
        ("llama-tied-biased", {HEAD: "mxfp4"}, {}),
        ("llama-tied-biased", {"*embed_tokens": "w4a16"}, {}),
        ("llama-tied-biased", {HEAD: "w4a16_asym", EMBEDDING: "w4a16"}, {"rotate": True}),
    ],
    ids=str,
)
@torch.no_grad()
def test_quantized_ends_are_untied_and_lose_what_the_evaluation_says(
    name, rules, settings, checkpoint, tmp_path
):
    source = checkpoint(name)
    result = run(source, tmp_path / "out", rules, **settings)
    found = tiny.tensors(result.quantized)

    for module, word in ((HEAD, "head"), (EMBEDDING, "embed")):
        is_chosen = any(word in pattern for pattern in rules)
        assert (f"{module}.weight_scale" in found) == is_chosen == (f"{module}.weight" not in found)
    assert not json.loads((result.quantized / "config.json").read_text())["tie_word_embeddings"]
    ids = held_out(stages.plan(source, **JUDGED))
    (judged,) = Judge(source, None, {"text": ids})(result.quantized, False).values()
    assert judged == pytest.approx(divergence(result), rel=0.02)
    assert divergence(result) > 3 * divergence(run(source, tmp_path / "plain", None))


def test_transformers_runs_a_quantized_head(checkpoint, tmp_path):
    source = checkpoint("llama-tied-biased")
    result = run(source, tmp_path, {HEAD: "w4a16"})
    found = figures(source, load_export(result.quantized), held_out(stages.plan(source, **JUDGED)))
    assert found["kl"] == pytest.approx(divergence(result), rel=0.02)


def test_a_target_raises_only_modules_of_the_stacks(checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text(words(2000, 0))
    text = {"data.path": tmp_path / "text.txt", "evaluate.length": 64}
    job = checkpoint(), tmp_path / "out", {HEAD: "w8a16"}, "w4a16"
    target = divergence(run(*job, **text)) / 2
    result = run(*job, **text, **{"quant.target_kl": target, "overwrite": True})
    assert divergence(result) <= target
    assert f"{HEAD}.weight_packed" in tiny.tensors(result.quantized)


def test_a_pattern_that_covers_the_stacks_reaches_nothing_else(checkpoint):
    rules = {"*": "w4a16", "*.mlp": "w8a16", HEAD: "w8a16"}
    job = planned(checkpoint("llava"), "fp8_dynamic", per_module=rules)
    assert [p.module.rpartition(".")[2] for p in job.selection.outer] == [HEAD]


def test_a_towers_blocks_are_quantized_apart_from_the_layers_of_the_same_names(
    checkpoint, tmp_path
):
    rules = {"*vision_tower": "w8a16", "*vision_tower.*.fc2": None}
    ignored = {"quant.ignore": ["model.layers.0.self_attn"]}
    result = run(checkpoint("llava"), tmp_path, rules, "w4a16", **ignored)
    assert "which the text has none of; what the quantized tower loses" in str(result)

    model = load_export(result.quantized).model
    block, original = model.vision_tower.encoder.layers[0], tiny.load(checkpoint("llava")).model
    assert block.self_attn.q_proj.quantization_scheme.weights.num_bits == 8
    assert not hasattr(block.mlp.fc2, "quantization_scheme")
    assert not hasattr(model.language_model.layers[0].self_attn.q_proj, "quantization_scheme")
    pixels = torch.randn(1, 3, *[original.config.vision_config.image_size] * 2)
    found, expected = (one.vision_tower(pixels).last_hidden_state for one in (model, original))
    assert 0 < (found - expected).norm() < 0.05 * expected.norm()


def test_a_prediction_layer_takes_a_scheme_under_each_servers_name(checkpoint, tmp_path):
    source = edited(checkpoint("glm4_moe"), tmp_path / "source", tiny.add_prediction_layer)
    rules = {"model.layers.2": "w8a16", "model.layers.2.*.o_proj": None}
    found = tiny.tensors(run(source, tmp_path / "out", rules, "w4a16").quantized)

    assert found["model.layers.2.mlp.experts.3.up_proj.weight_packed"].shape == (64, 128 // 4)
    for kept in ("self_attn.o_proj.weight", "mlp.gate.weight"):
        name = f"model.layers.2.{kept}"
        assert torch.equal(found[name], tiny.tensors(source)[name])
    config = config_of(planned(source, "w4a16", per_module=rules))
    (own,) = (
        g["targets"] for g in config["config_groups"].values() if "Linear" not in g["targets"]
    )
    for layer in ("model.layers.2", "model.decoder"):
        for inner in ("self_attn.qkv_proj", "mlp.experts.0.up_proj"):
            assert covers(own, f"{layer}.{inner}")
            assert not covers(config["ignore"], f"{layer}.{inner}")
        assert covers(config["ignore"], f"{layer}.self_attn.o_proj")


@pytest.mark.parametrize(
    ("name", "rules", "message"),
    [
        ("llama", {HEAD: "nvfp4"}, "cannot have a static scale"),
        ("llama", {HEAD: "fp8_block"}, "No server takes lm_head in FP8 blocks"),
        ("llama", {EMBEDDING: "fp8_dynamic"}, "only in w8a16 or w4a16"),
        ("llama", {"model.norm": "w8a16"}, "covers nothing that is quantized"),
        ("gemma2", {HEAD: "w8a16"}, "not known to give lm_head a scheme"),
        ("hy_v3", {EMBEDDING: "w8a16"}, "not known to give model.embed_tokens a scheme"),
        ("llava", {"*vision_tower.*.q_proj": "w8a16"}, "which vLLM runs as one"),
    ],
    ids=str,
)
def test_what_no_server_takes_is_refused_in_the_plan(name, rules, message, checkpoint):
    with pytest.raises(SmoothError, match=message):
        stages.plan(checkpoint(name), **SETTINGS | {"quant.per_module": rules})
