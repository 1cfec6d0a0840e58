"""What a planned run will need."""

from ray_smooth.job import Job
from ray_smooth.plan import sizes
from ray_smooth.report.progress import size
from ray_smooth.stats.recorder import FIRST_ROWS


def needs(job: Job) -> str:
    plan, settings = job.plan, job.settings
    lines = ["The run will need:"]
    disk = f"{size(job.size)} for the model"
    if job.corpus:
        engine, corpus = job.engine(), job.corpus
        weights = sizes.engine_memory(job.shapes, engine.dtype, engine.ranks)
        lines += [
            f"  calibration  {corpus.tokens:,} tokens in {corpus.sequences:,} sequences and "
            f"{len(corpus.chunks)} chunks, at {len(plan.taps):,} taps",
            f"  engine       {engine.name} in {engine.dtype}: {settings.engine.replicas} x "
            f"{engine.ranks} devices, each with about {size(weights)} of weights",
        ]
        rows = min(settings.calibrate.rows + FIRST_ROWS, corpus.tokens)
        sampled = sizes.rows_size(plan, rows, settings.calibrate.expert_rows, job.dtype)
        disk += f", {size(sampled)} for sampled rows"
    lines += [
        f"  memory       {size(sizes.searcher_memory(plan, job.shapes))} for each searcher, "
        f"{size(sizes.converter_memory(plan, job.shapes))} for each converter",
        f"  disk         {disk}",
    ]
    return "\n".join(lines)
