"""The stages that run on the pool of workers, as tasks. A journal keeps the finished ones."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ray_smooth.actors.dispatch import Task
from ray_smooth.actors.session import Pool, Session
from ray_smooth.checkpoint import writer
from ray_smooth.conversion import Conversion
from ray_smooth.journal import Journal
from ray_smooth.plan.policy import Step
from ray_smooth.plan.site import Layer
from ray_smooth.quality.evaluate import VARIANTS, Evaluation
from ray_smooth.search.batches import shards
from ray_smooth.search.results import Outcome, load_outcomes
from ray_smooth.search.saved import SavedSearch

Work = tuple[str, str, tuple[Any, ...], int]  # a task's name, method, arguments and size


def search(
    session: Session, stage: SavedSearch, steps: Sequence[Step], journal: Journal, pool: Pool
) -> tuple[list[Outcome], list[Outcome]]:
    """Each step's outcome, and a grid of alphas on a few of the sites."""
    work: list[Work] = []
    for shard in shards(steps, stage.checkpoint.shapes):
        first, last = shard[0].site.layer, shard[-1].site.layer
        name = f"search {first.name}" + f" to {last.index}" * (first != last)
        work.append((name, "search", (shard, stage.taps_of(shard)), len(shard)))
    if sample := stage.to_survey(steps):
        work.append(("survey alphas", "survey", (sample, stage.taps_of(sample)), 0))
    work = [
        (name, method, (*args, journal.folder / name), size) for name, method, args, size in work
    ]
    _run(session, "search", "sites", stage, work, journal, pool)
    found = [load_outcomes(journal.folder / name) for name, *_ in work]
    survey = found.pop() if sample else []
    return [outcome for shard in found for outcome in shard], survey


def convert(
    session: Session, stage: Conversion, layers: Sequence[Layer], journal: Journal, pool: Pool
) -> dict[str, dict[str, float]]:
    """Write the shards and verify them. Returns the gate's errors by layer."""
    source, pieces = stage.source, writer.pieces(stage.source)
    named = {f"{source.entries[some[0]].file}, piece {n}": some for n, some in enumerate(pieces)}
    work = [(f"convert {n}", "write", (some,), source.size(some)) for n, some in named.items()]
    _run(session, "convert", "B", stage, work, journal, pool)

    def watch(errors: Mapping[str, float] | None) -> None:
        worst = max([session.metrics.get("gate_error"), *(errors or {}).values()])
        session.metrics.set("gate_error", worst)

    checks: list[Work] = [(f"gate {layer.name}", "verify_layer", (layer,), 1) for layer in layers]
    checks += [(f"verify {name}", "verify_piece", (some,), 1) for name, some in named.items()]
    # What was written before a crash is checked again.
    errors = _run(session, "gate", "checks", stage, checks, None, pool, watch)
    return {layer.name: errors[f"gate {layer.name}"] for layer in layers}


def evaluate(
    session: Session, stage: Evaluation, known: dict[str, Any], pool: Pool
) -> dict[str, dict[str, float]]:
    """`known` keeps the unsmoothed models' results, for the next runs of a sweep."""
    keys = {variant: stage.key(variant) for variant in VARIANTS}
    work: list[Work] = [(f"evaluate {v}", "run", (v,), 1) for v in VARIANTS if keys[v] not in known]
    ran = _run(session, "evaluate", "models", stage, work, None, pool)
    states = {v: ran.get(f"evaluate {v}") or known[keys[v]] for v in VARIANTS}
    known |= {keys[variant]: states[variant] for variant in VARIANTS[:-1]}
    found: list[dict[str, dict[str, float]]] = []
    session.run(stage, [Task("compare predictions", "compare", (states,), found.append)], pool)
    return found[0]


def _run(
    session: Session,
    label: str,
    unit: str,
    stage: object,
    work: Sequence[Work],
    journal: Journal | None,
    pool: Pool,
    watch: Callable[[Any], None] = lambda _: None,
) -> dict[str, Any]:
    """The results, by name, of the work that the journal lacks."""
    total, found = sum(size for *_, size in work), {}
    left = [task for task in work if not (journal and journal.has(task[0]))]
    with session.progress(label, total, unit, total - sum(size for *_, size in left)) as progress:

        def done(name: str, size: int, result: Any) -> None:
            if journal:
                journal.mark(name)
            found[name] = result
            watch(result)
            progress.advance(size)

        tasks = [Task(name, how, args, partial(done, name, size)) for name, how, args, size in left]
        session.run(stage, tasks, pool)
    return found
