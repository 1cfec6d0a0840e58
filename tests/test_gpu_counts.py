"""What the job asks of a GPU, counted on a pretend one. The checks are in gpu_counts.py."""

import sys

import pytest

from tests import command

IN_CI = [
    "the_pretend_gpu_refuses_tensors_of_the_host",
    "gptq_takes_17_launches_a_column_for_any_stack",
    "weights_go_up_as_stored_and_only_results_come_down",
]
OTHERS = [
    "the_same_holds_with_twice_the_experts_and_the_text",
    "the_plan_gives_a_workers_peak_and_its_time",
    "the_plan_holds_for_experts_in_groups",
    "other_jobs_run_on_a_gpu",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "checks",
    [IN_CI, *(pytest.param([check], marks=pytest.mark.matrix) for check in OTHERS)],
    ids=lambda checks: checks[-1],
)
def test_on_a_pretend_gpu(checks, tmp_path):
    done = command.run(tmp_path, *checks, command=[sys.executable, "-m", "tests.gpu_counts"])
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(checks)
