"""What reaches into vLLM."""

import sys
from types import SimpleNamespace

import pytest
import torch

from ray_smooth import SmoothError
from ray_smooth.patches import check, experts, runtime, variables
from tests import command


@pytest.mark.slow
@pytest.mark.matrix
def test_the_real_triton_kernel_gives_the_statistics_of_the_recomputation(checkpoint):
    program = [sys.executable, "-m", "tests.triton_experts"]
    done = command.succeed(checkpoint("hy_v3"), command=program, TRITON_INTERPRET="1")
    assert "Compared the experts of 2 layers." in done.stdout


@pytest.mark.slow
def test_the_install_script_checks_each_part_and_names_what_is_missing(tmp_path):
    script = [command.ROOT / "patches/install.sh"]
    whole = command.succeed(command=script, PYTHON=sys.executable).stdout
    for part in ("vLLM 0.3", variables.STATISTICS, variables.ROWS, *check.POINTS):
        assert f"ok      {part}" in whole

    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text('__version__ = "0.31.2"')
    hollow = command.run(command=script, cwd=tmp_path, PYTHON=sys.executable)
    assert hollow.returncode == 1
    assert "FAILED  vLLM 0.31.2: install a version from 0.32 to 0.36" in hollow.stdout
    for part in (variables.STATISTICS, variables.ROWS, *check.POINTS):
        assert f"FAILED  {part}" in hollow.stdout


def test_a_changed_signature_stops_a_collector(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.35.0"))
    monkeypatch.setattr(check, "POINTS", {"json:JSONEncoder.encode": ("x",)})
    with pytest.raises(SmoothError, match=r"JSONEncoder.encode: it takes \('o',\), not \('x',\)"):
        check.require()


@pytest.mark.parametrize(
    ("spread", "monolithic", "message"), [(1, 0, "expert parallelism"), (0, 1, "monolithic")]
)
def test_experts_that_no_tap_can_see_are_refused(spread, monolithic, message):
    layer = SimpleNamespace(
        moe_config=SimpleNamespace(use_ep=spread),
        quant_method=SimpleNamespace(is_monolithic=monolithic),
    )
    with pytest.raises(SmoothError, match=message):
        experts.routed_experts(SimpleNamespace(routed_experts=layer), "experts")


def test_hy3s_fused_attention_is_refused():
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].hpc_rope_norm = None
    runtime.refuse_fused_attention(model)
    model[0].hpc_rope_norm = torch.nn.Identity()
    with pytest.raises(SmoothError, match="HPC_ATTN"):
        runtime.refuse_fused_attention(model)
