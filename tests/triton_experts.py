"""Run as a program, under TRITON_INTERPRET=1: one engine, first recomputing, then on Triton.

The two matrix kernels, the activation and the code around them are vLLM's own. Its CUDA helpers
that sort tokens by expert and sum the slots have no CPU build, so plain torch stands in for them.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from ray_smooth.actors.collector import RankInfo, engine_environment, rank_environments
from ray_smooth.engines.rank import Rank
from ray_smooth.patches import experts, variables
from ray_smooth.stats.recorder import Recorder, Sampling
from tests import stages, tiny

PACKAGE = "vllm.model_executor.layers.fused_moe"


def with_constants(kernel, language):
    """The placeholder's `constexpr` is None."""
    kernel.__annotations__ = {n: a or language.constexpr for n, a in kernel.__annotations__.items()}
    return kernel


def align(topk_ids, block, count, *_, **__):
    ids, rows, owners = topk_ids.flatten(), [], []
    for expert in range(count):
        own = (ids == expert).nonzero().flatten().tolist()
        rows += own + [len(ids)] * (-len(own) % block)
        owners += [expert] * -(-len(own) // block)
    return tuple(torch.tensor(x, dtype=torch.int32) for x in (rows, owners, [len(rows)]))


def switch_to_triton(engine, model):
    import triton
    import triton.language
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

    # vLLM's CPU build has put a placeholder in Triton's place.
    kernels = sys.modules[f"{PACKAGE}.fused_moe"]
    kernels.triton, kernels.moe_align_block_size = triton, align
    kernels.tl = sys.modules[TritonExperts.__module__].tl = triton.language
    for name in ("fused_moe_kernel", "write_zeros_to_output"):
        setattr(kernels, name, triton.jit(with_constants(getattr(kernels, name), triton.language)))
    _custom_ops.moe_sum = lambda slots, output: torch.sum(slots, 1, out=output)
    for name, own in tiny.load(model).named_modules():
        if name.endswith(".experts"):
            layer = engine._model.get_submodule(name).routed_experts
            layer.w13_weight.data, layer.w2_weight.data = own.gate_up_proj.data, own.down_proj.data
            method = layer.quant_method
            method.unquantized_backend, method.experts_cls = (
                UnquantizedMoeBackend.TRITON,
                TritonExperts,
            )
            method._init_moe_kernel(layer)


def main(model, scratch):
    job = stages.plan(model, engine="vllm", **{"data.samples": 2, "data.length": 24})
    spec, (chunk,) = job.engine(), job.corpus.chunks
    (own,) = rank_environments([RankInfo("", "", "127.0.0.1", 1)])
    os.environ.update(own | engine_environment(spec, "127.0.0.1", "test"))
    engine = Rank(spec, 0, "cpu", 1, scratch, f"{scratch}/meeting").engine

    def record():
        recorder = Recorder(
            spec.taps, 1, engine.device, Sampling(4, 16, expert_rows=8), chunk.lengths
        )
        engine.run(chunk, recorder)
        return {tap.func for tap in engine._expert_taps.values()}, *recorder.finish()

    ways, recomputed, rows = record()
    assert ways == {experts.recomputed_tap}
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(engine._llm.llm_engine.vllm_config):
        switch_to_triton(engine, model)
    engine._expert_taps = engine._tap_experts(spec)
    ways, tapped, tapped_rows = record()
    assert ways == {experts.kernel_tap}

    for group, vectors in recomputed.vectors.items():
        np.testing.assert_array_equal(tapped.counts[group], recomputed.counts[group])
        np.testing.assert_allclose(tapped.vectors[group], vectors, rtol=1e-4, atol=1e-5)
    for name, sample in rows.items():
        torch.testing.assert_close(vars(tapped_rows[name]), vars(sample), rtol=1e-4, atol=1e-4)

    os.environ[variables.ROWS] = "0"
    sys.modules["vllm.envs"].disable_envs_cache()
    assert not [name for name in record()[2] if name.endswith(".experts")]
    print(f"Compared the experts of {len(engine._expert_taps)} layers.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
