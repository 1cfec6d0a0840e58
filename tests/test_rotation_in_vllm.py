"""Real vLLM serves a rotated model as transformers runs the original."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from ray_smooth.engines.server import Server
from ray_smooth.stages.tasks import Task
from tests import stages, tiny
from tests.lasting import LastingRanks
from tests.test_rotation import ROTATED, rotated
from tests.test_vllm import DELTA_NETS, SERVED

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


@pytest.fixture(scope="module")
def served(cluster):
    """vLLM's log-probabilities of the tests' tokens."""
    with closing(LastingRanks()) as workers:

        def predict(folder):
            job, ids = stages.plan(folder), tiny.token_ids(99)
            engine = replace(job.engine_for("vllm", job.corpus), widen=False)
            sequences = [(row, None) for row in ids.numpy()]
            found = workers.serve(engine, Task("predict", Server.predict, (sequences, [])))
            return torch.tensor(found.log_probs)

        yield predict


def in_transformers(folder):
    log_probs = tiny.logits(tiny.load(folder))[:, :-1].log_softmax(-1)
    return log_probs.gather(2, tiny.token_ids(99)[:, 1:, None]).flatten()


@pytest.mark.parametrize("name", [name for name in ROTATED if name in SERVED] + ["nemotron_h"])
def test_vllm_serves_each_family_rotated(name, checkpoint, served, tmp_path):
    sizes = tiny.REAL_LATENT if "kv_lora_rank" in tiny.FAMILIES[name].config else {}
    if name == "nemotron_h":  # CPU vLLM has no kernel for experts without a gate
        sizes = {"hybrid_override_pattern": "M-*-"}
    source = checkpoint(name, **sizes)
    error = served(rotated(source, tmp_path).model) - in_transformers(source)
    assert error.abs().max() < 1e-4


@pytest.mark.parametrize("name", [name for name in ROTATED if name in DELTA_NETS])
def test_vllm_serves_delta_nets_rotated(name, checkpoint, served, tmp_path):
    """CPU vLLM runs them only in bfloat16, and with heads of the real size."""
    source = checkpoint(name, "bfloat16", linear_key_head_dim=128, linear_value_head_dim=128)
    error = served(rotated(source, tmp_path).model) - in_transformers(source)
    assert error.abs().median() < 0.01  # another model's differ by 0.2


def test_vllm_serves_minimax_rotated(checkpoint, served, tmp_path):
    """CPU vLLM lacks its sigmoid routing, so both sides run there with softmax."""
    source = checkpoint("minimax_m2", scoring_func="softmax")
    assert (served(rotated(source, tmp_path).model) - served(source)).abs().max() < 1e-4
