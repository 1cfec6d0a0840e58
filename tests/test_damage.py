"""Seeded damage to each kind of file. A reader gives the right result or our own error."""

import ast
import csv
import io
import json
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

from ray_smooth import SmoothError, SmoothQuantConfig, load_stats
from ray_smooth.checkpoint.legacy import as_safetensors
from ray_smooth.checkpoint.source import find_source
from ray_smooth.corpus.load import Texts
from ray_smooth.settings.schema import compose
from tests import stages, test_corpus, tiny
from tests.chats import sequences
from tests.test_angelslim import their_stats
from tests.test_rules import RULES

CHANCE = st.randoms(use_true_random=True)
UNDAMAGED = {}  # the result of each reader on each file
ODD = [None, True, -1, 0, 1.5, 10**30, "", "x", "\ud800", [], [None], [[1]], {}, {"a": None}]


def scramble(data, chance):
    """Cut, flip, drop or insert bytes, near the ends more often, where formats keep their maps."""
    place = chance.choice(
        [chance.randrange(len(data)), chance.randrange(400), -chance.randrange(400)]
    ) % len(data)
    noise = chance.choice(
        [chance.randbytes(1), chance.choice([b'"', b"[", b"{", b",", b"\n", b"9", b"-"])]
    )
    return chance.choice(
        [
            data[:place],
            *(
                data[:place] + noise * n + data[place + skip :]
                for n, skip in ((1, 1), (1, 1), (0, 3), (2, 0))
            ),
        ]
    )


def mutate(value, chance):
    """Replace or remove one value somewhere in a JSON document."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.1:
        return chance.choice(ODD)
    value, key = (
        value.copy(),
        chance.choice(list(value) if isinstance(value, dict) else range(len(value))),
    )
    if chance.random() < 0.15:
        del value[key]
    else:
        value[key] = mutate(value[key], chance)
    return value


def survives_damage(read, path, chance, oracle=None):
    """Damage the file. `read` must then raise our error, or give the undamaged file's result.

    Damage can also turn one valid file into another. `read` may then give what the `oracle` does,
    which reads the file with other code.
    """
    whole = path.read_bytes()
    if (control := (read.__code__, path.name, whole)) not in UNDAMAGED:
        UNDAMAGED[control] = read()
        assert oracle is None or oracle() == UNDAMAGED[control]
    as_json = path.suffix == ".json" and chance.random() < 0.7
    path.write_bytes(
        json.dumps(mutate(json.loads(whole), chance)).encode()
        if as_json
        else scramble(whole, chance)
    )
    try:
        found = read()
    except SmoothError:
        pass
    else:
        assert found == UNDAMAGED[control] or (oracle and found == oracle())
    finally:
        path.write_bytes(whole)


def values(tensors):
    """Tensors or arrays by name, in a form that == compares exactly."""
    return {name: (tuple(x.shape), np.asarray(x).tobytes()) for name, x in tensors.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damage")


def decoded(data):
    return data.decode(errors="surrogateescape")  # a bad byte in a key makes it another key


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.strip()]


def table(text, separator):
    rows = csv.DictReader(io.StringIO(text), delimiter=separator)
    return [{name: cell(name, one) for name, one in row.items()} for row in rows]


def cell(name, text):
    """A list is spelt as in JSON, or as in Python."""
    if name not in ("messages", "tools") or not text.startswith("["):
        return text or None
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text.strip())


# How the standard library, or pyarrow, reads each of the formats.
READERS = {
    "a.jsonl": lambda data: json_lines(decoded(data)),
    "a.json": lambda data: json.loads(decoded(data)),
    "a.csv": lambda data: table(decoded(data), ","),
    "a.tsv": lambda data: table(decoded(data), "\t"),
    "a.parquet": lambda data: pq.ParquetFile(io.BytesIO(data)).read().to_pylist(),
}


def tokens(path=None, records=None):
    given = compose({"data.path": path, "data.length": 200})
    model = SimpleNamespace(is_encoder_decoder=False, vocab_size=264)
    return sequences(
        Texts(given, lambda: test_corpus.TOKENIZER, model, records=records).calibration
    )


@settings(max_examples=800)
@given(
    CHANCE,
    *(st.sampled_from(list(x)) for x in (test_corpus.SHAPES, READERS, test_corpus.COMPRESSIONS)),
)
def test_damaged_data(folder, chance, shape, name, suffix):
    if chance.random() < 0.5:
        name, suffix = "a.json", ""
    if name.endswith("sv") and shape not in ("text", "prompt", "messages"):
        shape = "messages"
    content = test_corpus.FORMATS[name](test_corpus.SHAPES[shape])
    path = folder / (name + suffix)
    path.write_bytes(
        test_corpus.COMPRESSIONS[suffix](content.encode() if isinstance(content, str) else content)
    )

    def oracle():
        with xopen(path, "rb") as file:
            records = READERS[name](file.read())
        return tokens(records=records if isinstance(records, list) else [records])

    survives_damage(lambda: tokens(path), path, chance, oracle)


@settings(max_examples=200)
@given(CHANCE)
def test_damaged_rules(folder, chance):
    path = folder / "rules.yaml"
    path.write_text(RULES)

    def oracle():
        return SmoothQuantConfig(**yaml.safe_load(path.read_bytes()))

    survives_damage(lambda: SmoothQuantConfig.from_yaml(path), path, chance, oracle)


@pytest.fixture(scope="module")
def model(folder):
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    return tiny.save(tiny.build("hy_v3", **narrow), folder / "model", max_shard_size="100KB")


@pytest.fixture(scope="module")
def stats(model, folder):
    job = stages.plan(model, **{"data.samples": 2})
    stages.calibrate(job, folder / "out")
    return job, folder / "out/stats"


@settings(max_examples=100)
@given(CHANCE)
def test_damaged_statistics(stats, folder, chance):
    job, path = stats

    def read():
        """The statistics have digests, so no damage gives other ones."""
        scales = stages.search(job, path.parent)
        return values(scales), pickle.dumps(load_stats(path))

    survives_damage(read, chance.choice(sorted(path.rglob("*.*"))), chance)


@pytest.fixture(scope="module")
def angelslim(model, folder):
    found = their_stats(model, folder / "scratch")
    down = {
        k: {"alpha": 0.5, "smooth_weight": v["ema"]}
        for k, v in found.items()
        if v["ema"] and "down" in k
    }
    for name, content in (("stats", found), ("scales", {"config": {}, "results": down})):
        (folder / f"{name}.json").write_text(json.dumps(content))


@settings(max_examples=150)
@given(CHANCE, st.sampled_from(["stats", "scales"]))
@pytest.mark.usefixtures("angelslim")
def test_damaged_files_of_angelslim(model, folder, chance, setting):
    path, key = folder / f"{setting}.json", {"stats": "absmax", "scales": "smooth_weight"}[setting]

    def read():
        given = stages.plan(model, **{setting: path}).imported
        found = [one.absmax for one in (given.stats or {}).values() if one.tokens]
        return sorted(x.tobytes() for x in found or (one.scale for one in given.scales.values()))

    def oracle():
        content = json.loads(path.read_bytes())
        entries = (
            one for one in content.get("results", content).values() if one.get("call_count", 1)
        )
        return sorted(np.float32(one[key]).tobytes() for one in entries if one[key] is not None)

    survives_damage(read, path, chance, oracle)


@settings(max_examples=300)
@given(CHANCE)
def test_damaged_checkpoints(model, chance):

    def read():
        find_source(str(model)).check_config()
        weights = stages.plan(model, **{"data.samples": 1}).weights
        weights.require_all_finite()
        return values({name: weights.read(name) for name in weights.dtypes})

    path = chance.choice([*sorted(model.iterdir()), *[model / "config.json"] * 4])
    survives_damage(read, path, chance, lambda: values(tiny.tensors(model)))


@settings(max_examples=60)
@given(CHANCE, st.booleans())
def test_damaged_bin_weights(model, folder, chance, zipped):
    old = shutil.copytree(
        model, folder / "old", dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*")
    )
    path = old / "pytorch_model.bin"
    torch.save(tiny.tensors(model), path, _use_new_zipfile_serialization=zipped)

    def read():
        with as_safetensors(find_source(str(old)), folder / "converted") as source:
            return values(tiny.tensors(source.folder))

    survives_damage(read, path, chance, lambda: values(torch.load(path, weights_only=True)))
