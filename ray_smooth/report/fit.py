"""Whether the job and its export fit the GPUs, and at which tensor-parallel sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.vllm_options import largest_step
from ray_smooth.plan import sizes
from ray_smooth.plan.configs import language_config
from ray_smooth.plan.ranks import cuts_evenly
from ray_smooth.report.disk import disk
from ray_smooth.run.job import Job
from ray_smooth.utils.gpus import Gpu
from ray_smooth.utils.progress import size

USUAL_GPU = Gpu(80 * 10**9, "H100")

_SERVED_SHARE = 0.75  # of a server's memory may go to weights, and the rest to its KV cache
_RUNTIME = 2 << 30  # CUDA's context, NCCL's buffers and what the allocator cannot use
_USUAL_GPUS = (24, 48, 80, 141)  # in GB
_MOST_RANKS = 64


@dataclass(frozen=True)
class RankMemory:
    """What one rank of an engine holds, in bytes."""

    weights: int
    cache: int
    activations: int  # with the hooks' vectors and sampled rows

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.activations + _RUNTIME


def rank_memory(job: Job, engine: EngineSpec, device: str) -> RankMemory:
    assert job.corpus
    language, options = language_config(job.config), job.settings.calibrate
    step = largest_step(engine, language, device)
    weights = sizes.engine_memory(job.shapes, engine.dtype, engine.ranks)
    if engine.name == "vllm" and job.source.quantization():  # it runs them as they are stored
        weights = engine.size // engine.ranks
    chunks = len(job.corpus.row_chunks)
    rows = min(options.sampled_rows // chunks, engine.chunk_tokens)
    held = sizes.hooks_memory(
        job.plan, rows, options.expert_rows // chunks, engine.dtype, engine.ranks
    )
    held += sizes.step_memory(
        job.layout, job.shapes, language, step.tokens, engine.dtype, engine.ranks
    )
    return RankMemory(weights, step.cache_bytes if engine.name == "vllm" else 0, held)


def fit_lines(job: Job, engine: EngineSpec, gpus: Sequence[Gpu]) -> Iterator[str]:
    """`engine` is the one that would run on these GPUs. Without any, it speaks of usual ones."""
    cuttable = [n for n in range(1, _MOST_RANKS + 1) if cuts_evenly(job.layout.taps, n)]
    totals = {
        ranks: rank_memory(job, replace(engine, name="vllm", ranks=ranks), "cuda").total
        for ranks in (cuttable if job.runs_on_vllm else [])
    }

    def least(memory: float) -> int | None:
        return next((ranks for ranks, total in totals.items() if total <= memory), None)

    if not gpus:
        yield "none is in sight"
        if totals:
            cells = (f"{least(each * 1e9) or 'none'} at {each} GB" for each in _USUAL_GPUS)
            yield f"the least tensor-parallel size that fits is {', '.join(cells)}"
        return
    gpu, needed = min(gpus), rank_memory(job, engine, "cuda").total
    fits = needed <= gpu.memory and engine.ranks <= len(gpus)
    yield f"{len(gpus)} of them, the smallest {gpu.name} with {size(gpu.memory)}"
    if not engine.stream:
        verdict = "fits" if fits else "does NOT fit"
        yield f"calibration {verdict}: it needs {engine.ranks} with {size(needed)} each"
    if (ranks := least(gpu.memory)) and ranks <= len(gpus):
        if ranks != engine.ranks or engine.stream:
            replicas = f"{len(gpus) // ranks} at a time"
            yield f"engine.tensor_parallel_size={ranks} is the least that fits, with {replicas}"
    elif totals:
        yield f"vLLM needs {ranks or f'over {_MOST_RANKS}'} such GPUs"


def gpu_memory(job: Job, gpu: Gpu = USUAL_GPU) -> int:
    """The most that a worker takes of its GPU."""
    held = min(job.held_memory, int(sizes.HELD_SHARE * gpu.memory))  # more waits on the host
    return held + max(job.stage_memory("cuda", gpu.memory).values()) + _RUNTIME


def worker_fit(job: Job, gpus: Sequence[Gpu]) -> str:
    needed = gpu_memory(job, min(gpus, default=USUAL_GPU))
    too_much = ", which does NOT fit" if gpus and needed > min(gpus).memory else ""
    return f"on a GPU, a worker takes up to {size(needed)}{too_much}"


def serving_fit(job: Job, allowed: Sequence[int], gpus: Sequence[Gpu]) -> str:
    """How many GPUs hold the export, at one of the `allowed` tensor-parallel sizes."""
    export = disk(job, ["quantized"])["the export"]

    def least(memory: float) -> object:
        enough = (ranks for ranks in allowed if export <= _SERVED_SHARE * memory * ranks)
        return next(enough, f"over {allowed[-1]}")

    kinds = [min(gpus).memory] if gpus else [each * 1e9 for each in _USUAL_GPUS]
    cells = ", ".join(f"{least(each)} of {each / 1e9:.0f} GB" for each in kinds)
    return f"the fewest GPUs that serve its {size(export)}, with room for a KV cache, are {cells}"
