"""Intervals, the assistant's figures, overflows, sizes and the commands that a run prints."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks import exports
from ray_smooth.corpus.turns import assistant_tokens
from ray_smooth.evaluation.intervals import half_width, positive_interval
from tests import stages, tiny
from tests.chats import ANSWER, ASKS, CALLS, GETS, SAYS, THOUGHT, TOOLS, Reader, model_folder, turn
from tests.test_corpus import lines
from tests.test_evaluation import held_out
from tests.test_unseen_text import words

JUDGED = {"evaluate.samples": 4, "evaluate.length": 128, "export": True}


@pytest.mark.parametrize(("size", "t"), [(2, 12.706), (4, 3.182), (31, 2.042), (2001, 1.961)])
def test_equally_long_sequences_give_students_interval(size, t):
    means = np.random.default_rng(size).random(size)
    expected = t * means.std(ddof=1) / size**0.5
    assert half_width(100 * means, np.full(size, 100)) == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("size", [4, 16])
def test_the_interval_covers_the_true_mean_as_often_as_it_claims(size):
    chance, covered = np.random.default_rng(0), []
    for _ in range(2000):
        counts = chance.integers(200, 512, size)
        low, high = positive_interval(counts * chance.gamma(9, 1 / 9, size), counts)
        covered.append(low <= 1 <= high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("template", ["qwen3", "glm", "gpt_oss", "mistral", "parts", "tekken"])
def test_the_assistants_tokens_are_its_turns_and_nothing_that_others_wrote(template, tmp_path):
    reader = Reader(model_folder(tmp_path, template))
    later = [turn("user", "And back?"), turn("assistant", "At six.", reasoning_content=THOUGHT)]
    record = {"messages": [ASKS, SAYS, *later]}
    if template != "parts":
        record = {"messages": [ASKS, CALLS, GETS, SAYS, *later], "tools": TOOLS}
    ids = np.array(reader.ids(record))

    (mask,) = assistant_tokens(reader.tokenizer, reader.config, [ids])

    own, others = (reader.tokenizer.decode(ids[some].tolist()) for some in (mask, ~mask))
    whole = reader.tokenizer.decode(ids.tolist())
    for said in (ANSWER, "At six.", THOUGHT, '"day"'):
        assert (said in own, said in others) == (said in whole, False), said
    for heard in ("next ferry?", "And back?", "When ferries leave", "At \\", 'At "'):
        assert heard not in own
    assert ANSWER in own


def test_the_assistants_figures_are_those_of_its_own_tokens(checkpoint, tmp_path):
    chats = [[turn("user", words(6, n)), turn("assistant", words(3, -n - 1))] for n in range(16)]
    (tmp_path / "chats.jsonl").write_text(lines([{"messages": chat} for chat in chats]))
    source = shutil.copytree(checkpoint(), tmp_path / "model")
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    (source / "chat_template.jinja").write_text(
        template + "{{ '[assistant]' * add_generation_prompt }}"
    )
    settings = JUDGED | {"data.path": tmp_path / "chats.jsonl", "quant": "nvfp4a16"}
    result = stages.run(source, tmp_path / "out", **settings)

    ids = held_out(stages.plan(source, **settings))
    model = exports.load_export(result.quantized)[0]
    with torch.no_grad():
        p, q = (one(ids).logits.log_softmax(-1) for one in (tiny.load(checkpoint()), model))
    answer = slice(-19, -1)  # the positions that predict 17 letters and spaces, and the turn's end
    found = result.summary["quality"]["assistant"]
    surprise = -p[:, answer].gather(2, ids[:, -18:, None]).mean()
    assert found["tokens"] == 4 * 18
    assert found["original"]["perplexity"] == pytest.approx(float(surprise.exp()), 1e-4)
    kl = (p.exp() * (p - q)).sum(-1)[:, answer].mean()
    assert found["smoothed"]["kl"] == pytest.approx(float(kl), 0.02)
    assert "on its 72 tokens alone" in str(result)


def test_each_figure_lies_in_its_interval_and_one_sequence_gives_none(checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text(words(900, 0))
    settings = JUDGED | {"data.path": tmp_path / "text.txt"}
    quality = stages.run(checkpoint(), tmp_path / "out", **settings).summary["quality"]
    sequences = json.loads((tmp_path / "out/evaluation.json").read_text())["sequences"]

    for variant in ("quantized", "smoothed"):
        for name, (low, high) in quality["intervals"][variant].items():
            assert low < quality[variant][name] < high
    assert np.mean([one["smoothed"]["kl"] for one in sequences]) == pytest.approx(
        quality["smoothed"]["kl"]
    )
    assert not {"assistant", "overflow"} & quality.keys()
    alone = stages.run(checkpoint(), tmp_path / "out", **settings | {"evaluate.samples": 1})
    assert "too little text for intervals" in str(alone)


def test_overflows_are_counted_as_the_export_meets_them(checkpoint, tmp_path):
    (tmp_path / "narrow.txt").write_text("ab" * 2000)
    settings = JUDGED | {"quant": "int8_static", "data.path": tmp_path / "narrow.txt"}
    settings["evaluate.require_gain"] = False
    result = stages.run(checkpoint(), tmp_path / "out", **settings)

    model, roundings = exports.load_export(result.quantized)
    stored, beyond = load_file(result.quantized / "model.safetensors"), {}

    def count(name, x):
        beyond.setdefault(name, []).append(x.abs().amax(-1) > 128 * stored[f"{name}.input_scale"])
        return roundings[name](x)

    for name in roundings:
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, n=name: count(n, x[0]))
    model(held_out(stages.plan(checkpoint(), **settings)))
    shares = {
        name: float(torch.cat(some).float().mean())
        for name, some in beyond.items()
        if not name.endswith(("k_proj", "v_proj", "up_proj"))
    }
    found = result.summary["quality"]["overflow"]
    assert 0.01 < found["share"] == pytest.approx(np.mean(list(shares.values())), 0.05)
    assert found["worst_share"] == pytest.approx(max(shares.values()), 0.05)
    assert found["worst_tap"] in str(result)


def test_the_summary_gives_the_size_and_ends_with_the_serving_command(checkpoint, tmp_path):
    out = tmp_path / "it's $(out)"
    settings = JUDGED | {"quant": "w4a16", "quant.group_size": 32, "quant.kv_cache": "fp8"}
    result = stages.run(checkpoint(dtype="bfloat16"), out, **settings)

    size, shard = result.summary["size"], result.quantized / "model.safetensors"
    weights = sum(x.numel() for x in tiny.tensors(checkpoint()).values())
    assert size["bits_per_weight"] == 8 * shard.stat().st_size / weights
    assert size["bits_per_linear_weight"] == pytest.approx(4 + 16 / 32, abs=0.02)
    label, *command = shlex.split(str(result).splitlines()[-1])
    assert label == "Serve:"
    assert command == ["vllm", "serve", str(result.quantized), "--kv-cache-dtype", "fp8"]


@pytest.mark.parametrize(
    "more", [["+experiment=mine", "-cd", "mine"], ["rotate=true", "stage=search"]]
)
def test_a_sweep_ends_with_a_command_that_exports_its_winner(
    more, main, checkpoint, in_process, tmp_path
):
    small = [f"{key}={value}" for key, value in (stages.SMALL | {"evaluate.samples": 2}).items()]
    common = [
        f"model={checkpoint()}",
        "output_dir=a b",
        "write_model=false",
        "export=false",
        *small,
        *more,
    ]
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/mine.yaml").write_text("# @package _global_\nseed: 3\n")
    last = main("-m", "smooth.alpha=0.0,auto", *common).splitlines()[-1]
    in_process.ran.clear()

    label, program, *arguments = shlex.split(last)
    served = main(*arguments).splitlines()[-1]

    assert (label, program) == ("Winner:", "ray-smooth")
    best = json.loads((tmp_path / "a b/sweep.json").read_text())["runs"][0]["folder"]
    assert shlex.split(served)[1:] == ["vllm", "serve", f"{tmp_path}/a b/{best}/quantized"]
    assert not [name for name in in_process.ran if name.startswith(("calibrate", "search"))]


def test_an_encoder_decoder_gets_no_serving_command(checkpoint, tmp_path):
    result = stages.run(checkpoint("mbart"), tmp_path, export=True)
    assert result.quantized
    assert "vllm serve" not in str(result)
