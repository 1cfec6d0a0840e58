"""Seeded damage to each kind of file. A reader gives a result or our own error, and no other."""

import json
import shutil
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_smooth import SmoothError, SmoothQuantConfig, load_stats
from ray_smooth.checkpoint.legacy import as_safetensors
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.source import find_source
from ray_smooth.smoothing.saved import SavedStats
from ray_smooth.stages.search import Searcher
from tests import stages, test_corpus, tiny
from tests.test_angelslim import their_stats
from tests.test_rules import RULES

CHANCE = st.randoms(use_true_random=True)
ACCEPTED = set()  # the undamaged controls that have passed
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


def survives_damage(read, path, chance):
    """`read` must accept the file as it is. Damaged, it gives a result or our own error."""
    whole = path.read_bytes()
    if (control := (read.__code__, path.name, whole)) not in ACCEPTED:
        read()
        ACCEPTED.add(control)
    as_json = path.suffix == ".json" and chance.random() < 0.7
    path.write_bytes(
        json.dumps(mutate(json.loads(whole), chance)).encode()
        if as_json
        else scramble(whole, chance)
    )
    try:
        with suppress(SmoothError):
            read()
    finally:
        path.write_bytes(whole)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damage")


@settings(max_examples=800)
@given(
    CHANCE,
    *(
        st.sampled_from(list(x))
        for x in (test_corpus.SHAPES, test_corpus.FORMATS, test_corpus.COMPRESSIONS)
    ),
)
def test_damaged_data(folder, chance, shape, name, suffix):
    records = test_corpus.SHAPES[shape]
    if chance.random() < 0.5:
        name, suffix = "a.json", ""
    content = test_corpus.FORMATS[name](records)
    path = folder / (name + suffix)
    path.write_bytes(
        test_corpus.COMPRESSIONS[suffix](content.encode() if isinstance(content, str) else content)
    )

    def read():
        assert test_corpus.load(path).tokens > 1

    survives_damage(read, path, chance)


@settings(max_examples=200)
@given(CHANCE)
def test_damaged_rules(folder, chance):
    (folder / "rules.yaml").write_text(RULES)

    def read():
        assert isinstance(SmoothQuantConfig.from_yaml(folder / "rules.yaml").exclude, tuple)

    survives_damage(read, folder / "rules.yaml", chance)


@pytest.fixture(scope="module")
def model(folder):
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    return tiny.save(tiny.build("hy_v3", **narrow), folder / "model", max_shard_size="100KB")


@pytest.fixture(scope="module")
def stats(model, folder):
    job = stages.plan(model, **{"data.samples": 2})
    stages.calibrate(job, folder / "out")
    return job, folder / "out/stats"


@settings(max_examples=150)
@given(CHANCE)
def test_damaged_statistics(stats, folder, chance):
    job, path = stats
    taps, applied = {tap.name: tap for tap in job.plan.taps}, job.plan.applied[-2:]

    def read():
        assert "Worst outliers" in str(load_stats(path))
        stage = Searcher(job.weights, SavedStats.open(path), job.settings.search, job.site_schemes)
        stage.search(applied, taps, folder / "search", torch.device("cpu"))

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

    def read():
        assert stages.plan(model, **{setting: folder / f"{setting}.json"}).sites

    survives_damage(read, folder / f"{setting}.json", chance)


@settings(max_examples=300)
@given(CHANCE)
def test_damaged_checkpoints(model, chance):

    def read():
        find_source(str(model)).check_config()
        job = stages.plan(model, **{"data.samples": 1})
        job.weights.require_all_finite()
        assert job.sites

    survives_damage(
        read, chance.choice([*sorted(model.iterdir()), *[model / "config.json"] * 4]), chance
    )


@settings(max_examples=60)
@given(CHANCE, st.booleans())
def test_damaged_bin_weights(model, folder, chance, zipped):
    old = shutil.copytree(
        model, folder / "old", dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*")
    )
    torch.save(
        tiny.tensors(model), old / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )

    def read():
        with as_safetensors(find_source(str(old)), folder / "converted") as source:
            assert Shards.open(source).entries

    survives_damage(read, old / "pytorch_model.bin", chance)
