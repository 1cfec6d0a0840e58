"""`quant.max_size`: the choice of each part's bits, and the export that fits."""

import itertools
import json
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.divergence import Judge
from ray_smooth import SmoothError
from ray_smooth.export.serving import serving
from ray_smooth.settings.schema import compose
from tests import command, stages
from tests.marks import in_ci
from tests.test_evaluation import held_out
from tests.test_four_bits import assert_vllm_takes
from tests.test_unseen_text import words

# Its ends are a third of it, as in a small trained model.
TIED = {"name": "llama", "dtype": "bfloat16", "tie_word_embeddings": True, "vocab_size": 1024}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(words(3000, 0))
    judged = {"evaluate.samples": 4, "evaluate.length": 64}
    return judged | {"data.path": path, "write_model": False, "export": True}


def size_of(export):
    return sum(path.stat().st_size for path in export.glob("*.safetensors"))


def loss(result):
    return result.summary["quality"]["smoothed"]["kl"]


@pytest.fixture(scope="module")
def fitted(checkpoint, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    return folder, stages.by_default(
        checkpoint(**TIED), folder, **text, **{"quant.max_size": "330kB"}
    )


def test_a_size_that_loses_too_much_is_told_to_grow(checkpoint, text, fitted, tmp_path):
    folder, result = fitted
    shutil.copytree(folder, tmp_path / "out")
    strict = {"quant.max_size": "330kB", "evaluate.max_kl": loss(result) / 2}
    with pytest.raises(SmoothError, match=r"Choose a larger quant\.max_size, or raise"):
        stages.by_default(checkpoint(**TIED), tmp_path / "out", **text, **strict)


@torch.no_grad()
def test_the_export_fits_and_has_the_evaluations_loss(checkpoint, text, fitted):
    folder, result = fitted
    assert 0.97 * 330_000 < size_of(result.quantized) <= 330_000
    assert "starts from quant=nvfp4a16" in str(result)
    assert re.search(r"Limit: .* Another 33.0kB would remove about \d+% of the loss", str(result))
    assert re.search(r"Scheme: .*the embedding \(\d+% of the linear weights\) in int", str(result))
    assert 'id="frontier"' in (folder / "report.html").read_text()
    layers = [one for one in result.summary["schemes"] if one["modules"] > 1]
    assert {(one["types"][0], one["rounding"]) for one in layers} >= {("int8", "gptq")}
    ids = held_out(stages.plan(checkpoint(**TIED), **text, **{"quant.max_size": "330kB"}))
    (found,) = Judge(checkpoint(**TIED), None, {"text": ids})(result.quantized, False).values()
    assert found == pytest.approx(loss(result), rel=0.05)


def test_another_size_measures_nothing_again_and_beats_a_preset_that_fits(
    checkpoint, text, fitted, tmp_path
):
    out, workers = shutil.copytree(fitted[0], tmp_path / "out"), stages.InProcess()
    preset = stages.by_default(checkpoint(**TIED), tmp_path / "preset", **text, quant="nvfp4a16")
    settings = text | {"quant.max_size": int(1.05 * size_of(preset.quantized))}
    with pytest.raises(SmoothError, match=r"changed: quant\.max_size"):
        stages.by_default(checkpoint(**TIED), out, **settings)
    result = stages.by_default(checkpoint(**TIED), out, None, workers, overwrite=True, **settings)
    assert not [n for n in workers.ran if n.startswith(("calibrate", "search", "sensitivity"))]
    assert size_of(result.quantized) <= settings["quant.max_size"]
    assert loss(result) < loss(fitted[1])
    ids = held_out(stages.plan(checkpoint(**TIED), **settings))
    judge = Judge(checkpoint(**TIED), None, {"text": ids})
    assert judge(result.quantized, False)["text"] < judge(preset.quantized, False)["text"]


def test_deleted_levels_are_made_again_only_when_they_are_needed(
    checkpoint, text, fitted, tmp_path
):
    out, settings = shutil.copytree(fitted[0], tmp_path / "out"), text | {"quant.max_size": 330_000}
    shutil.rmtree(out / "raised")
    stages.by_default(checkpoint(**TIED), out, None, workers := stages.InProcess(), **settings)
    assert workers.ran == []
    shutil.rmtree(out / "quantized")
    stages.by_default(checkpoint(**TIED), out, **settings)
    assert command.contents(out / "quantized") == command.contents(fitted[0] / "quantized")


@pytest.mark.parametrize("name", in_ci(["qwen3_moe"], ["llama", "qwen3_moe", "gpt_oss", "llava"]))
def test_the_plan_refuses_a_size_out_of_reach_with_one_that_holds(name, checkpoint, text, tmp_path):
    source = checkpoint(name, "bfloat16")
    with pytest.raises(SmoothError, match="out of reach") as error:
        stages.run(source, None, stage="plan", **text, **{"quant.max_size": "10kB"})
    least = re.findall(r"max_size=(\S+),", str(error.value))[-1]
    result = stages.run(source, tmp_path, **text, **{"quant.max_size": least})
    limit = compose({"quant.max_size": least}).quant.max_size
    assert 0.95 * limit < size_of(result.quantized) <= limit  # headers weigh much at this size


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant.max_size": "big"}, "quant.max_size"),
        ({"quant.max_size": 0}, "above 0"),
        ({"quant.max_size": "1GB", "export": False}, "cannot go with export=false"),
        ({"quant.max_size": "1GB", "evaluate.samples": 0}, "needs an evaluation"),
    ],
)
def test_a_size_that_cannot_be_meant_is_refused(settings, message):
    with pytest.raises(SmoothError, match=message):
        compose(settings)
    assert compose({"quant.max_size": "1.5 GiB"}).quant.max_size == 3 << 29


@pytest.mark.parametrize("key", ["quant.max_size", "quant.target_kl"])
def test_both_work_with_no_data(key, checkpoint, tmp_path):
    settings = {"data.generate": "auto", "data.length": 48, "evaluate.length": 48}
    settings |= {"evaluate.samples": 1, "export": True, key: 500_000 if "size" in key else 1e-4}
    result = stages.run(checkpoint(**TIED), tmp_path, quant="nvfp4a16", **settings)
    assert result.summary["target"]["raised"] > 0
    assert size_of(result.quantized) <= 500_000 if "size" in key else loss(result) <= 1e-4


def test_the_head_is_rounded_better_with_the_backward_walks_rows(checkpoint, text, tmp_path):
    settings = text | {"quant.per_module": {"*": None, "lm_head": "nvfp4a16"}, "export": False}
    with_rows, without = (
        stages.by_default(
            checkpoint(), tmp_path / str(on), **settings, **{"calibrate.gradients": on}
        )
        for on in (True, False)
    )
    assert loss(with_rows) < 0.8 * loss(without)
    assert ("rounded to nearest" in str(without.summary["notes"])) > bool(
        with_rows.summary["notes"]
    )


def test_the_parts_of_the_ends_add_up_too(checkpoint, text, tmp_path):
    rules = {"*": None, "lm_head": "w4a16", "embed_tokens": "w4a16"}
    settings = text | {"quant.per_module": rules, "evaluate.sensitivity": True}
    result = stages.run(checkpoint(**TIED), tmp_path, **settings)
    blocks = json.loads((tmp_path / "sensitivity.json").read_text())["blocks"]
    assert set(blocks) == {"lm_head", "model.embed_tokens"}
    assert min(blocks.values()) > 0
    assert sum(blocks.values()) == pytest.approx(loss(result), rel=0.1)


@pytest.fixture(scope="module")
def ladder(checkpoint, text):
    one_layer = checkpoint(**TIED, num_hidden_layers=1)
    settings = {"quant.max_size": "300kB", "quant.ignore": ["*.self_attn"]}
    job = stages.plan(one_layer, **text, **settings)
    units = list(job.selection.units)
    every = (
        {unit: rung for unit, rung in zip(units, rungs, strict=True) if rung != "stays"}
        for rungs in itertools.product(("stays", "w8a16", None), repeat=len(units))
    )
    sized = [(one, job.ladder.model.export_bytes(job.ladder.apply(one))) for one in every]
    return job.ladder, units, sized


@given(st.lists(st.floats(0.3, 1), min_size=4, max_size=4), st.integers(0, 200_000))
def test_no_other_choice_that_fits_loses_less(ladder, losses, room):
    (ladder, units, sized), left = ladder, {"stays": 1, "w8a16": 0.1, None: 0}
    losses, limit = dict(zip(units, losses, strict=True)), min(size for _, size in sized) + room

    def total(raised):
        return sum(losses[unit] * left[raised.get(unit, "stays")] for unit in units)

    (choice,) = ladder.best(losses, {unit: 0.1 * one for unit, one in losses.items()}, [limit])
    assert choice.size == ladder.model.export_bytes(ladder.apply(choice.raised)) <= limit
    assert choice.loss == pytest.approx(total(choice.raised))
    fitting = [total(raised) for raised, size in sized if size <= limit - 100]
    assert choice.loss <= min(fitting, default=choice.loss) + 1e-9


@pytest.mark.parametrize("quant", ["w4a16", "nvfp4", "w4a8", "int8_dynamic", "mxfp4a16"])
def test_a_raise_loses_no_gpu_and_no_server(quant, checkpoint, text):
    job = stages.plan(checkpoint("qwen2_moe"), quant=quant, **text, **{"quant.group_size": 32})
    raised = dict(list(job.ladder.to_eight_bits.items())[::2])
    before, after = (
        serving(one, job.layout.taps, job.config)
        for one in (job.selection, job.ladder.apply(raised))
    )
    assert raised
    assert set(after["gpus"]) >= set(before["gpus"])
    assert set(after["sglang"].get("gpus", ())) >= set(before["sglang"].get("gpus", ()))


@pytest.mark.matrix
def test_vllm_takes_a_fitted_export(checkpoint, text, tmp_path):
    settings = text | {"stage": "all", "quant.max_size": "330kB"}
    mixture = checkpoint("qwen2_moe", "bfloat16")
    own = settings | {"quant": "nvfp4a16", "quant.max_size": size_of(mixture) // 2}
    assert_vllm_takes([(checkpoint(**TIED), settings), (mixture, own)], tmp_path)
