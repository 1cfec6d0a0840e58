"""Pictures in the data: how they are read, and that every stage sees what transformers sees."""

import base64
import functools
import json
import re
import shutil
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image

from ray_smooth import load_stats, smooth
from ray_smooth.errors import SmoothError
from ray_smooth.streaming.model import StreamedModel
from tests import seeing, stages, tiny
from tests.chats import text
from tests.marks import in_ci
from tests.seeing import chat, data_url, picture, png, shows
from tests.test_corpus import lines
from tests.test_export import load_export
from tests.test_vllm import assert_same_statistics, calibrate, rows

MODELS = in_ci(["idefics3"], ["idefics3", "qwen2_vl", "qwen3_vl"])
QUESTION, ANSWER = "What is it?", "It has many squares."
JUDGED = {"data.samples": 8, "evaluate.samples": 4, "export": True, "evaluate.max_kl": None}
JUDGED["evaluate.require_gain"] = False


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name="idefics3": seeing.save(name, tmp_path_factory.mktemp("m")))


@pytest.fixture
def folder(tmp_path):
    """The data's own, which is not the working one."""
    (tmp_path / "data/sub").mkdir(parents=True)
    picture().save(tmp_path / "data/sub/é 1.png")
    return tmp_path / "data"


def saved(folder, *records):
    (folder / "chats.jsonl").write_text(lines(records))
    return {"data.path": folder / "chats.jsonl"}


def by_transformers(source, record, **options):
    """The inputs that the processor's own chat code makes."""

    def decoded(part):
        if part["type"] == "text":
            return part
        return {"type": "image", "image": Image.open(urlopen(part["image_url"]["url"]))}

    processor, messages = transformers.AutoProcessor.from_pretrained(source), []
    for one in record["messages"]:
        parts = text(one["content"]) if isinstance(one["content"], str) else one["content"]
        messages.append(one | {"content": list(map(decoded, parts))})
    options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, add_special_tokens=False, **options)


def sharegpt(question):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": ANSWER}]


ENCODED = base64.b64encode(png(picture())).decode()
SPELLINGS = [
    chat(shows(data_url(picture()))),
    chat(shows("sub/é 1.png")),
    chat(shows(" sub/e\u0301 1.png ")),
    chat({"type": "image_url", "image_url": "sub/é 1.png"}),
    chat({"image_url": {"url": "sub/é 1.png"}}),
    chat({"type": "input_image", "image_url": data_url(picture())}),
    chat({"type": "image", "image": "sub/é 1.png"}),
    chat({"type": "image", "source": {"type": "base64", "data": ENCODED}}),
    chat({"type": "image"}) | {"images": ["sub/é 1.png"]},
    {"conversations": sharegpt(f"<image>\n{QUESTION}"), "image": "sub/é 1.png"},
    {"conversations": sharegpt(QUESTION), "Image": "sub/é 1.png"},
    {"question": QUESTION, "answer": ANSWER, "images": '["sub/é 1.png"]'},
]


def assert_is_the_plain_chat(job, source):
    ((ids, pictures),) = job.corpus.sources
    assert ids.tolist() == by_transformers(source, SPELLINGS[0])["input_ids"][0].tolist()
    assert np.array_equal(pictures.images()[0], picture())
    assert job.notes == []


@pytest.mark.parametrize("differ", [True, False])
def test_one_text_is_no_repeat_with_another_picture(differ, model, folder):
    records = [chat(shows(data_url(picture(seed * differ)))) for seed in range(8)]
    for seed, record in enumerate(records):
        record["messages"][-1]["content"] = str(seed)
    notes = stages.plan(model(), **saved(folder, *records)).notes
    assert any("repeat an earlier" in one for one in notes) != differ


@pytest.mark.parametrize("record", SPELLINGS)
def test_each_spelling_gives_the_processors_tokens(record, model, folder):
    assert_is_the_plain_chat(stages.plan(model(), **saved(folder, record)), model())


@pytest.mark.parametrize("kind", ["struct", "list", "bytes", "path", "dataset"])
def test_a_table_gives_them_too(kind, model, folder):
    cell = {"bytes": png(picture()), "path": "gone.png"}
    column = {"struct": cell, "list": [cell], "bytes": cell["bytes"], "path": "sub/é 1.png"}
    row = {"question": QUESTION, "answer": ANSWER, "images": column.get(kind, [picture()])}
    if kind == "dataset":
        import datasets

        datasets.Dataset.from_list([row]).save_to_disk(folder / "table")
    else:
        pq.write_table(pa.Table.from_pylist([row]), folder / "table.parquet")
    path = next(folder.glob("table*"))
    assert_is_the_plain_chat(stages.plan(model(), **{"data.path": path}), model())


def test_a_picture_is_upright_and_on_white(model, folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().rotate(90, expand=True).save(folder / "turned.png", exif=exif)
    Image.new("RGBA", (60, 60), (9, 9, 9, 0)).save(folder / "clear.png")
    job = stages.plan(model(), **saved(folder, chat(shows("turned.png"), shows("clear.png"))))
    turned, clear = job.corpus.sources[0][1].images()
    assert np.array_equal(turned, picture())
    assert np.all(np.array(clear) == 255)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat(shows("gone.png")), "gone.png', which is no file"),
        (chat(shows("sub")), "which is no file"),
        (chat(shows("http://127.0.0.1:9/a.png")), "web address, which is never fetched"),
        (chat(shows("chats.jsonl")), "it is none of PNG"),
        (chat(shows("cut.png")), "cannot be read"),
        (chat(shows("data:image/png;base64,A")), "cannot be read"),
        (chat(shows("huge.png")), "over 67,108,864 pixels"),
        (chat({"type": "image"}), "1 places for pictures, and 0"),
        ({"conversations": sharegpt("<image><image>"), "image": "sub/é 1.png"}, "2 places"),
        (chat(shows("sub/é 1.png"), *text("<image>")), "has <image> 2 times"),
        (chat(*[shows("sub/é 1.png")] * 30), "tokens, and it has 2,048"),
    ],
)
def test_a_bad_picture_is_a_bad_record(record, message, model, folder):
    (folder / "cut.png").write_bytes(png(picture())[:200])
    if "huge" in str(record):
        Image.new("1", (8200, 8200)).save(folder / "huge.png")
    settings = saved(folder, SPELLINGS[0], record)
    with pytest.raises(SmoothError, match="line 2") as error:
        stages.plan(model(), **settings)
    assert message in str(error.value)
    job = stages.plan(model(), **settings, **{"data.on_error": "skip"})
    assert job.corpus.sequences == 1
    assert "Skipped 1 bad records" in job.notes[0]


def test_the_length_counts_from_the_last_picture(model, folder):
    record = chat(*text("Look. " * 300), shows("sub/é 1.png"), answer="long " * 50)
    job = stages.plan(model(), **saved(folder, record), **{"data.length": 8})
    ((ids, pictures),) = job.corpus.sources
    whole = by_transformers(model(), chat(*text("Look. " * 300), shows(data_url(picture()))))
    assert ids.tolist() == whole["input_ids"][0, : pictures.length + 8].tolist()
    assert pictures.token not in whole["input_ids"][0, pictures.length :]


def test_one_question_on_other_pictures_is_held_out(model, folder):
    records = [chat(shows(data_url(picture(n)))) for n in range(6)]
    settings = saved(folder, *records) | {"data.samples": 3, "evaluate.samples": 6}
    job = stages.plan(model(), **settings, **{"evaluate.path": str(folder / "chats.jsonl")})
    used, held = ({one.files[0] for _, one in c.sources} for c in (job.corpus, job.held_out))
    assert (len(used), len(held), used & held) == (3, 3, set())


def test_a_model_without_a_processor_is_refused_only_for_pictures(model, folder, tmp_path):
    source = shutil.copytree(model(), tmp_path / "model")
    for path in source.glob("*processor_config.json"):
        path.unlink()
    with pytest.raises(SmoothError, match="no processor loads"):
        stages.plan(source, **saved(folder, SPELLINGS[0]))
    job = stages.plan(source, **saved(folder, SPELLINGS[0]), **{"data.pictures": False})
    assert "left out (pictures)" in job.notes[0]


def records_of(corpus, records):
    return [records[int(place.rpartition(" ")[2]) - 1] for place in corpus.places]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_statistics_are_those_of_transformers(name, stream, model, folder, tmp_path):
    records, whole, seen = seeing.chats(4), tiny.load(model(name)), []
    settings = saved(folder, *records) | {"engine.stream": stream, "stage": "calibrate"}
    stages.run(model(name), tmp_path / "out", **settings)
    down = whole.get_decoder().layers[1].mlp.down_proj
    down.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    for record in records:
        whole(**by_transformers(model(name), record))
    (tap,) = (v for k, v in load_stats(tmp_path / "out").items() if "1.mlp.down_proj" in k)
    np.testing.assert_allclose(tap.mean_square, torch.cat(seen).square().mean(0), rtol=1e-3)


@torch.no_grad()
def divergence(source, export, records):
    """Over the positions that neither are nor predict a piece of a picture."""
    models, found = (tiny.load(source), load_export(export)), []
    for inputs in (by_transformers(source, record) for record in records):
        p, q = (model(**inputs).logits[0].log_softmax(-1) for model in models)
        pieces = inputs["input_ids"][0] == models[0].config.image_token_id
        found.append((p.exp() * (p - q)).sum(-1)[~(pieces | pieces.roll(-1))])
    return float(torch.cat(found).mean())


@pytest.mark.parametrize("name", MODELS)
def test_the_figure_is_that_of_the_export_in_transformers(
    name, model, folder, tmp_path, monkeypatch
):
    records, towers, through = seeing.chats(12), [], StreamedModel._through_tower
    monkeypatch.setattr(
        StreamedModel, "_through_tower", lambda *args: towers.append(1) or through(*args)
    )
    settings = saved(folder, *records) | JUDGED | {"quant": "w4a16", "quant.group_size": 64}
    result = stages.by_default(model(name), tmp_path / "out", **settings)
    job = stages.plan(model(name), **settings)
    expected = divergence(model(name), result.quantized, records_of(job.held_out, records))
    assert result.summary["quality"]["smoothed"]["kl"] == pytest.approx(expected, rel=0.01)
    assert "Not scored" not in str(result)
    pieces = tiny.load(model(name)).config.image_token_id
    texts = [ids[ids != pieces] for ids, _ in job.held_out.sources]
    assert result.summary["quality"]["tokens"] == sum(map(len, texts)) < job.held_out.tokens
    (scheme,), tensors = result.summary["schemes"], tiny.tensors(model(name))
    matrices = {
        n: x.numel()
        for n, x in tensors.items()
        if x.dim() == 2 and re.search(r"(layers|blocks)\.", n)
    }
    in_tower = sum(size for n, size in matrices.items() if "vis" in n)
    assert scheme["share"] == pytest.approx(1 - in_tower / sum(matrices.values())) != 1
    used, held = (sum(bool(one) for _, one in c.sources) for c in (job.corpus, job.held_out))
    assert len(towers) == 2 * used + 4 * held > 0  # forward and back, and four models

    shutil.rmtree(folder)
    del settings["data.path"]
    again = stages.by_default(model(name), tmp_path / "2", stats=tmp_path / "out", **settings)
    assert again.summary["quality"]["smoothed"] == result.summary["quality"]["smoothed"]


def test_the_figure_has_a_quantized_tower_and_the_sensitivity_adds_up(model, folder, tmp_path):
    records = seeing.chats(12)
    settings = saved(folder, *records) | JUDGED | {"quant": "w8a16", "quant.group_size": 32}
    plain = stages.run(model(), tmp_path / "plain", **settings, **{"evaluate.sensitivity": True})
    kl = plain.summary["quality"]["smoothed"]["kl"]
    assert plain.summary["sensitivity"]["kl"] == pytest.approx(kl, rel=0.1)

    settings["quant.per_module"] = {"*vision_model*": "w4a16"}
    result = stages.run(model(), tmp_path / "out", **settings)
    held_out = records_of(stages.plan(model(), **settings).held_out, records)
    found = result.summary["quality"]["smoothed"]["kl"]
    assert found == pytest.approx(divergence(model(), result.quantized, held_out), rel=0.01)
    assert found > 1.5 * kl


def test_a_result_without_pictures_is_kept_and_compared_with_them(model, folder, tmp_path):
    records = seeing.chats(12)
    settings = saved(folder, *records) | JUDGED
    old = stages.run(model(), tmp_path / "old", **settings, **{"data.pictures": False}).quantized
    with pytest.raises(SmoothError, match=r"data\.pictures=false keeps it"):
        stages.run(model(), tmp_path / "old", **settings)
    for path in old.glob("*processor_config.json"):
        path.unlink()
    result = stages.run(model(), tmp_path / "new", **settings, **{"evaluate.compare": [str(old)]})
    expected = divergence(
        model(), old, records_of(stages.plan(model(), **settings).held_out, records)
    )
    assert result.summary["compared"][0]["smoothed"]["kl"] == pytest.approx(expected, rel=0.1)


def test_a_figure_says_which_inputs_it_leaves_out(model, checkpoint, folder, tmp_path):
    def line(source, name, records, **more):
        settings = saved(folder, *records) | JUDGED | {"export": False} | more
        found = str(stages.run(source, tmp_path / name, **settings)).splitlines()
        return "".join(one for one in found if one.startswith("Not scored"))

    heard = seeing.chats(12)
    for record in heard:
        record["messages"][0]["content"].append({"type": "input_audio"})
    assert line(model(), "a", heard).endswith("leave out the audio of 4 of its sequences")
    assert "the pictures of" in line(model(), "b", seeing.chats(12), **{"data.pictures": False})
    texts = seeing.chats(48)[3::4]
    assert line(model(), "c", texts).endswith("pictures, which the text has none of")
    assert not line(checkpoint(), "d", [{"text": json.dumps(one)[100:]} for one in texts])


@torch.no_grad()
def test_the_model_answers_with_the_picture_in_sight(model, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_smooth.engines.writer.LIKELIEST", 1)
    record = chat(shows(data_url(picture())))
    settings = saved(folder, record) | {"data.generate": True, "data.length": 64}
    stages.run(model(), tmp_path / "out", stage="calibrate", **settings)
    prompt = {"messages": record["messages"][:1]}
    inputs = by_transformers(model(), prompt, add_generation_prompt=True)
    expected = tiny.load(model()).generate(**inputs, max_new_tokens=12)[0].tolist()
    (found,) = pq.read_table(tmp_path / "out/stats/text.parquet")["source"].to_pylist()
    assert found[: len(expected)] == expected


@pytest.mark.matrix
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl", "qwen3_vl"])
def test_both_engines_give_the_same_statistics(name, model, folder, tmp_path):
    settings = saved(folder, *seeing.chats(8))
    found, expected = (
        calibrate(model(name), tmp_path / engine, engine, **settings)
        for engine in ("vllm", "transformers")
    )
    assert_same_statistics(load_stats(found), load_stats(expected))
    tap = stages.plan(model(name)).plan.taps[-1]
    torch.testing.assert_close(
        *(vars(rows(one, tap)) for one in (found, expected)), rtol=1e-3, atol=1e-4
    )


@pytest.mark.matrix
@pytest.mark.usefixtures("cluster")
def test_vllm_answers_and_serves_with_pictures(model, folder, tmp_path):
    settings = saved(folder, *seeing.chats(12)) | JUDGED | {"data.generate": True}
    settings |= {"engine": "vllm", "quant": "fp8_dynamic", "evaluate.served": True}
    settings["evaluate.answer_length"] = 8
    served = smooth(model(), tmp_path / "out", settings=stages.SMALL | settings).summary["served"]
    assert served["original_gap"] < 1e-4 < served["expected_loss"]
