"""Sources that are quantized already: block FP8, and the formats of compressed-tensors."""

import json
import shutil

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor, pack_to_int32
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    apply_quantization_config,
    dequantize,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

from ray_smooth import SmoothError, SmoothQuantConfig
from ray_smooth.checkpoint.encodings import declared_encodings
from ray_smooth.checkpoint.source import find_source
from ray_smooth.checkpoint.weights import Weights
from tests import stages, tiny
from tests.command import contents
from tests.marks import in_ci, slow_matrix
from tests.test_checkpoints import edit_json, edited
from tests.test_export import load_export
from tests.test_reuse import redone

SMALL = {"data.samples": 4, "data.length": 64, "evaluate.samples": 1, "evaluate.length": 64}
MATRICES = ("_proj.weight", "_proj_with_mqa.weight", ".gate_up_proj", ".down_proj")
DOWN = "model.layers.0.mlp.down_proj.weight"


def in_fp8(source, folder, block=(32, 32)):
    """The model as DeepSeek stores its own. Returns the folder and the values that it holds."""
    values = {}

    def encode(matrix):
        rows, columns = block or matrix.shape
        blocks = [row.split(columns, 1) for row in matrix.float().split(rows)]
        steps = torch.tensor([[one.abs().max() / 448 for one in row] for row in blocks])
        spread = steps.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        spread = spread[: matrix.shape[0], : matrix.shape[1]]
        levels = (matrix / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        return levels, steps if block else steps[0, 0], (levels.float() * spread).to(matrix.dtype)

    def change(tensors):
        values.update(tensors)
        for name in [n for n in tensors if n.endswith(MATRICES) and "vision" not in n]:
            x = tensors[name]
            parts = (
                encode(x) if x.dim() == 2 else map(torch.stack, zip(*map(encode, x), strict=True))
            )
            tensors[name], tensors[name + ("_scale_inv" if block else "_scale")], values[name] = (
                parts
            )
            if not block:
                tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(())

    edited(source, folder, change)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=settings)
    return folder, values


def decoded_copy(source, folder, values):
    return edited(source, folder, lambda tensors: tensors.update(values))


def read_all(folder):
    weights = Weights.open(find_source(str(folder)))
    return {name: weights.read(name) for name in weights.shapes}


def read_config(folder):
    config = json.loads((folder / "config.json").read_text())
    config.get("quantization_config", {}).get("ignore", []).sort()  # it follows the file's order
    return config


def assert_same_result(source, copy, tmp_path, **settings):
    settings["evaluate.require_gain"] = False  # some of these sources are smoothed already
    found, expected = (
        stages.run(model, tmp_path / name, export=True, **SMALL | settings)
        for model, name in ((source, "found"), (copy, "expected"))
    )
    for folder in ("model", "quantized"):
        ours, theirs = (getattr(result, folder) for result in (found, expected))
        assert not tiny.changed(tiny.tensors(ours), tiny.tensors(theirs))
        assert read_config(ours) == read_config(theirs)
    assert found.summary["quality"]["smoothed"] == expected.summary["quality"]["smoothed"]


@pytest.mark.parametrize(
    ("name", "block", "settings"),
    [
        ("llama", (80, 48), {"engine.stream": True}),  # ragged at both edges
        ("mistral4", (32, 32), {}),  # its experts are stacked, and so are their scales
        *slow_matrix(
            ("llama", (32, 32), {}),
            ("llama", None, {"quant": "int8_static"}),
            ("qwen3_moe", (32, 32), {"quant": "nvfp4_experts"}),
        ),
    ],
    ids=str,
)
def test_an_fp8_source_gives_the_result_of_its_decoded_copy(
    name, block, settings, checkpoint, tmp_path
):
    original = checkpoint(name, "bfloat16")
    source, values = in_fp8(original, tmp_path / "source", block)
    copy = decoded_copy(original, tmp_path / "copy", values)
    assert not tiny.changed(read_all(source), values)
    assert_same_result(source, copy, tmp_path, **settings)


def test_transformers_decodes_block_fp8_as_we_do(checkpoint, tmp_path):
    source, _ = in_fp8(checkpoint("llama", "bfloat16"), tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    assert not tiny.changed(read_all(source), model.state_dict())


@pytest.mark.parametrize(
    ("quant", "other"), [("fp8_dynamic", "int-quantized"), ("int8_dynamic", "float-quantized")]
)
def test_a_group_of_bytes_may_lie_under_the_other_types_format(quant, other, checkpoint, tmp_path):
    source = stages.run(checkpoint(), tmp_path, export=True, quant=quant, search="fixed").quantized
    expected, config = read_all(source), read_config(source)["quantization_config"]
    for group in config["config_groups"].values():
        group.pop("format", None)
    edit_json(source / "config.json", quantization_config=config | {"format": other})
    assert not tiny.changed(read_all(source), expected)


def asymmetric(source, folder):
    """int4 with zero points, which we never write, so compressed-tensors does."""
    model = tiny.load(source).bfloat16()
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            ends = module.weight.unflatten(1, (-1, 32)).aminmax(dim=2)
            module.weight_scale.data, module.weight_zero_point.data = calculate_qparams(
                *ends, scheme.weights
            )
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    tiny.save(model, folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        *slow_matrix({"quant": "w4a16"}, {"quant": "int8_static"}),
        {"quant": "nvfp4"},
        *slow_matrix({"quant": "fp8_static", "quant.kv_cache": "fp8"}),
        {"quant": "fp8_dynamic", "quant.per_module": {"*.mlp": "w4a8"}},
        None,
    ],
    ids=str,
)
def test_a_compressed_tensors_source_decodes_as_in_transformers_and_gives_that_result(
    settings, checkpoint, tmp_path
):
    original = checkpoint("llama", "bfloat16")
    if settings:
        options = {"export": True, "quant.group_size": 32, "search": "fixed", "stage": "convert"}
        source = stages.run(original, tmp_path / "first", **options, **settings).quantized
    else:
        source = asymmetric(original, tmp_path / "first")
    values, theirs = read_all(source), load_export(source).state_dict()
    assert values.keys() == tiny.tensors(original).keys()
    for name, ours in values.items():  # load_export decodes in float32
        torch.testing.assert_close(ours, theirs[name].bfloat16(), rtol=2**-7, atol=0)
    assert_same_result(source, decoded_copy(original, tmp_path / "copy", values), tmp_path)


def test_a_decoded_model_has_its_own_index_and_is_reused(checkpoint, tmp_path):
    source, _ = in_fp8(checkpoint(), tmp_path / "source")
    stored = tiny.tensors(source)
    files = {name: f"model-0000{1 + ('scale' in name)}-of-00002.safetensors" for name in stored}
    (source / "model.safetensors").unlink()
    for file in set(files.values()):  # the scales lie apart from their levels
        save_file({n: x for n, x in stored.items() if files[n] == file}, source / file)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    result = stages.run(source, tmp_path / "out", **SMALL)
    before = contents(result.model)

    expected = tiny.build("llama")
    expected.load_state_dict(read_all(source))
    tiny.assert_same_logits(tiny.load(result.model), tiny.logits(expected))
    assert redone(stages.run(source, tmp_path / "out", **SMALL)) == []
    (result.model / "config.json").unlink()
    assert contents(stages.run(source, tmp_path / "out", **SMALL).model) == before


@pytest.mark.parametrize(
    "quant", in_ci(["fp8_block", "mxfp4"], ["w4a16", "nvfp4", "mxfp8", "w4a16_asym", "w8a16"])
)
def test_a_module_in_its_target_format_that_no_fold_touches_keeps_its_bytes(
    quant, checkpoint, tmp_path
):
    original = checkpoint("llama", "bfloat16", intermediate_size=256, num_key_value_heads=4)
    settings = SMALL | {"export": True, "quant": quant}
    source = stages.run(original, tmp_path / "first", **settings).quantized

    rules = SmoothQuantConfig(exclude=["*.mlp"], alpha=0.5)
    result = stages.run(source, tmp_path / "out", rules, **settings)

    before = tiny.tensors(source)
    changed = tiny.changed(before, tiny.tensors(result.quantized))
    assert [name for name in changed if "self_attn" in name]
    assert not [name for name in changed if ".mlp." in name and ".input_" not in name]

    by_default = stages.run(source, tmp_path / "default", **settings)
    changed = tiny.changed(before, tiny.tensors(by_default.quantized))
    assert not [name for name in changed if ".input_" not in name]
    assert stages.run(source, tmp_path / "plain", **settings | {"export": False}).model


def test_experts_whose_gate_and_up_have_a_global_scale_each_get_one(checkpoint, tmp_path):
    settings = SMALL | {"quant": "nvfp4_experts", "export": True}
    first = stages.run(
        checkpoint("qwen3_moe", "bfloat16"), tmp_path / "first", **settings
    ).quantized
    gate, up = (f"model.layers.0.mlp.experts.1.{name}_proj.weight" for name in ("gate", "up"))

    def halve(tensors):  # the same values
        tensors[f"{up}_global_scale"] /= 2
        tensors[f"{up}_scale"] = (tensors[f"{up}_scale"].float() / 2).to(torch.float8_e4m3fn)

    source = edited(first, tmp_path / "source", halve)
    rules = SmoothQuantConfig(exclude=["*.experts"])
    exported = stages.run(source, tmp_path / "out", rules, **settings).quantized

    found = tiny.tensors(exported)
    assert found[f"{gate}_global_scale"] == found[f"{up}_global_scale"]
    before, after = (read_all(folder)[up].float() for folder in (source, exported))
    assert (after - before).norm() < 0.15 * before.norm()
    assert not [
        n for n in tiny.changed(tiny.tensors(source), found) if "experts.2." in n and ".weight" in n
    ]


def setting(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(folder / "config.json", quantization_config=config | changes)

    return change


def tensor(change):
    def edit(folder):
        tensors = tiny.tensors(folder)
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


INT3 = {"g": {"weights": {"num_bits": 3, "type": "int", "strategy": "channel"}}}
PACKED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (tensor(lambda t: t.pop(f"{DOWN}_scale_inv")), f"{DOWN} is quantized, and .* lacks its"),
        (
            tensor(lambda t: t.update({f"{DOWN}_scale_inv": torch.ones(6, 4)})),
            rf"scales of {DOWN} have the shape \(6, 4\), and .* gives \(4, 6\)",
        ),
        (
            tensor(lambda t: t.update({f"{DOWN}_scale_inv": torch.ones(4, 6, dtype=torch.uint8)})),
            "are U8",
        ),
        (tensor(lambda t: t.update({DOWN: t[DOWN].float()})), "a scale with no quantized weight"),
        (setting(weight_block_size=[64, 64]), "have the shape"),
        (setting(weight_block_size="large"), "quantization_config is damaged"),
        (setting(quant_method="awq"), "already quantized, in awq"),
        (setting(**PACKED, config_groups=INT3), "pack-quantized format with 3 bits"),
        (setting(**PACKED, transform_config={"R4": {}}), "with online transforms"),
        (setting(**PACKED), "stored as F8_E4M3, which no scheme"),
        (lambda f: (f / "hf_quant_config.json").write_text("{}"), "in modelopt"),
        (lambda f: edit_json(f / "config.json", quantization_config=None), "does not say how"),
    ],
)
def test_a_source_that_cannot_be_decoded_is_refused_while_planning(
    damage, message, checkpoint, tmp_path
):
    source, _ = in_fp8(checkpoint(), tmp_path / "source")
    assert stages.plan(source).plan.applied
    damage(shutil.copytree(source, tmp_path / "damaged"))
    with pytest.raises(SmoothError, match=message):
        stages.plan(tmp_path / "damaged")


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_zero_points_and_reordered_groups_decode_as_in_compressed_tensors(bits, ordered):
    torch.manual_seed(bits)
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 16}
    groups = {"all": {"weights": weights | {"symmetric": False}, "format": "pack-quantized"}}
    (encoding,) = declared_encodings(
        {"quant_method": "compressed-tensors", "config_groups": groups}
    )
    half, steps = 2 ** (bits - 1), torch.rand(21, 4)
    levels, zeros = (torch.randint(-half, half, (21, n), dtype=torch.int8) for n in (64, 4))
    order = torch.randperm(64).int() // 16 if ordered else torch.full((64,), -1).int()
    stored = {"weight_packed": pack_to_int32(levels, bits), "weight_scale": steps}
    stored |= {"weight_zero_point": pack_to_int32(zeros, bits, 0), "weight_g_idx": order}
    expected = dequantize(levels, steps, zeros, QuantizationArgs(**weights), g_idx=order)
    assert torch.equal(encoding.decode(stored), expected)
