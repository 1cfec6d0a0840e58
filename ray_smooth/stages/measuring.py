"""What the stages that run the whole model on text share: their workers, and their tasks."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ray_smooth.corpus.chunks import parts
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.layerwise import LayerEvaluation, Outputs, Run, lanes, outputs
from ray_smooth.evaluation.sensitivity import attribute
from ray_smooth.plan import sizes
from ray_smooth.plan.configs import language_config
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.stages.tasks import Pool, Task, Workers, run_tasks
from ray_smooth.stages.walking import Part, saves_every


def evaluation_pool(job: Job) -> Pool:
    """The search's workers, unless they have too little memory to hold a whole layer."""
    wanted, memory = (
        job.settings.cluster.searchers,
        max(job.evaluator_memory, job.backward_memory()),
    )
    memory += 2 * job.held_memory
    if memory <= max(job.worker_memory, 2**31):
        return Pool(wanted, job.depth, job.worker_memory)
    return Pool(wanted, job.depth, sizes.LIBRARIES + memory)


def state_bytes(job: Job, tokens: int, dtype: str) -> int:
    return int(tokens * language_config(job.config).hidden_size * sizes.value_bytes(dtype))


def running(
    name: str,
    job: Job,
    journal: Journal,
    runs: Mapping[str, Run],
    conclude: Callable[[dict[str, Outputs]], None],
) -> Part:
    """The part of a walk that takes each run's text through its variant of the model."""
    layers = {layer.name: layer for layer in next(iter(runs.values())).evaluator.source.layers}
    tokens = sum(run.evaluator.text.tokens for run in runs.values())

    def gather(results: Mapping[str, Any]) -> None:
        conclude({run: outputs(list(results.values()), run) for run in runs})

    return Part(
        name,
        "layers",
        evaluation_pool(job),
        journal,
        sizes=dict.fromkeys(layers, 1),
        visit=lambda place: LayerEvaluation(runs, layers[place]),
        conclude=gather,
        lanes=list(lanes(runs)),
        saves_every=saves_every(state_bytes(job, tokens, "float32"), job.layer_bytes),
    )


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
