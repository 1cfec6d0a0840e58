"""What the stages that run the whole model on text share: their workers, and their tasks."""

from collections import Counter
from dataclasses import replace

from ray_smooth.corpus.chunks import parts
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.predictions import VARIANTS
from ray_smooth.evaluation.sensitivity import attribute
from ray_smooth.plan import sizes
from ray_smooth.run.job import Job
from ray_smooth.stages.tasks import Pool, Task, Workers, run_tasks


def evaluation_pool(job: Job) -> Pool:
    """The search's workers, unless they have too little memory to hold a whole layer."""
    wanted = job.settings.cluster.searchers
    if job.evaluator_memory <= max(job.worker_memory, 2**31):
        return Pool(wanted, job.depth, job.worker_memory, gpu=True)
    return Pool(wanted, len(VARIANTS), sizes.LIBRARIES + job.evaluator_memory, gpu=True)


def unit_losses(workers: Workers, job: Job, evaluator: Evaluator) -> dict[str, float]:
    """The part of the KL divergence that each `Projection.unit` causes on the evaluator's text."""
    tasks = [
        Task(f"sensitivity {number}", attribute, (replace(evaluator, text=text),), text.tokens)
        for number, text in enumerate(parts(evaluator.text, sizes.ATTRIBUTED_TOKENS))
    ]
    found = run_tasks(workers, tasks, evaluation_pool(job), label="sensitivity", unit="tokens")
    sums: Counter[str] = Counter()
    for task in tasks:  # in a fixed order, so that the last bits are too
        sums.update(found[task.name])
    positions = evaluator.text.positions
    return {unit: total / positions for unit, total in sums.items()}
