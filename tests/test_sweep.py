"""Sweeps through the command line."""

import json
import os
import shutil

import pytest

from ray_smooth.stages import evaluate
from ray_smooth.utils.patching import watched
from tests import command, tiny
from tests.faults import sabotage

FAST = ["engine=transformers", *command.SMALL[:-1], "evaluate.samples=2", "evaluate.length=128"]


def runs(folder):
    return json.loads((folder / "sweep.json").read_text())["runs"]


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_sweep_calibrates_once_ranks_its_runs_and_outlives_a_failed_one(
    main, checkpoint, tmp_path, monkeypatch, capsys
):
    taken, evaluated = sabotage(monkeypatch, {}), []
    monkeypatch.setattr(
        evaluate, "running", watched(evaluate.running, lambda *args: evaluated.extend(args[3]))
    )
    arguments = ["-m", f"model={checkpoint()}", "output_dir=out", *FAST]

    error = main(*arguments, "smooth.alpha=0.0,0.5,5,0.9,auto")

    found = runs(tmp_path / "out")
    assert error == "Error: 1 of 5 runs failed. The table gives the causes."
    assert taken.count("calibrate chunk 0") == evaluated.count("original") == 1
    assert evaluated.count("smoothed") == 4
    assert [run["kl"] for run in found[:4]] == sorted({run["kl"] for run in found[:4]})
    assert "smooth.alpha=5 is not valid" in found[4]["error"]
    table = capsys.readouterr().out.splitlines()
    assert [line.split()[:1] for line in table[2:6]] == [run["overrides"] for run in found[:4]]
    assert table[6].startswith("  FAILED smooth.alpha=5")
    assert "<svg" in (tmp_path / "out/sweep.html").read_text()
    best = tmp_path / "out/smooth.alpha-auto"
    assert (best / "stats/manifest.json").is_file()
    tiny.assert_same_logits(tiny.load(best / "model"), tiny.logits(tiny.load(checkpoint())))


@pytest.mark.usefixtures("in_process")
@pytest.mark.matrix
def test_other_data_or_one_other_weight_calibrates_again(main, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "m")

    def calibrated(*more):
        main(
            "-m",
            "model=m",
            "output_dir=out",
            *FAST,
            "evaluate.samples=0",
            "write_model=false",
            "export=false",
            *more,
        )
        found = runs(tmp_path / "out")
        assert all(run.get("mean_loss") for run in found), found
        return sum(run["calibrated"] for run in found)

    assert calibrated("seed=0,1", "quant=int8_dynamic,fp8_static") == 2  # a seed picks the records
    assert calibrated("search=grid,fixed") == 0
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    assert calibrated("search=grid,fixed") == 1
    assert not list((tmp_path / "out").rglob("model"))
