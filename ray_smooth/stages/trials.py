"""A target's trials: the model's figures after the first few of one list of raises."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ray_smooth.corpus.chunks import Corpus
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.layerwise import Outputs, Run
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED
from ray_smooth.export import raising
from ray_smooth.export.selection import Selection
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.stages.measuring import evaluation_pool, running
from ray_smooth.stages.tasks import Task, Workers, run_tasks
from ray_smooth.stages.walking import run_walk
from ray_smooth.streaming.states import State
from ray_smooth.utils.keeping import keep, kept
from ray_smooth.utils.records import Record, digest

log = logging.getLogger(__name__)

# A walk tries all that so many halvings could ask for. On a CPU, trials outweigh the reading.
HALVINGS = {"cpu": 1, "cuda": 3}

Trial = tuple[str, int]  # the name of a text, and the number of raises


class Trials:
    """Trials share a walk, and the journal keeps their figures for a job that is killed."""

    def __init__(
        self,
        workers: Workers,
        job: Job,
        journal: Journal,
        evaluator: Callable[[Corpus, Selection], Evaluator],
        texts: Mapping[str, Corpus],
    ) -> None:
        self._workers, self._job, self._journal = workers, job, journal
        self._evaluator, self._texts = evaluator, texts
        self._originals: dict[str, list[State]] = {}
        self.raises: Sequence[raising.Raise] = []

    def figures(self, text: str, count: int) -> Record:
        self.run([(text, count)])
        return kept(self._file((text, count)))

    def least(self, text: str, low: int, suffices: Callable[[Record], bool]) -> int:
        """The fewest raises from `low` on that suffice, by halving. All, if no fewer do."""
        high = len(self.raises)
        while low < high:
            if not kept(self._file((text, middle := (low + high) // 2))):
                ahead = _middles(low, high, HALVINGS[self._workers.device])
                self.run([(text, count) for count in ahead])
            low, high = (
                (low, middle) if suffices(self.figures(text, middle)) else (middle + 1, high)
            )
        return low

    def run(self, trials: Sequence[Trial]) -> None:
        """Those that have no figures yet, in one walk."""
        job, quant = self._job, self._job.settings.quant
        left = {
            f"{n} raises {text}": (text, n) for text, n in trials if not kept(self._file((text, n)))
        }
        runs = {}
        for name, (text, count) in left.items():
            selection = raising.apply(job.selection, quant, raising.taken(self.raises[:count]))
            runs[name] = Run(self._evaluator(self._texts[text], selection), SMOOTHED)
            if text not in self._originals:
                runs[text] = Run(runs[name].evaluator, ORIGINAL)

        def compare(ran: Mapping[str, Outputs]) -> None:
            self._originals |= {text: ran[text].states for text in self._texts if text in ran}
            tasks = []
            for name, (text, _) in left.items():
                states = {ORIGINAL: self._originals[text], SMOOTHED: ran[name].states}
                tasks.append(Task(name, runs[name].evaluator.compare, (states, None, False)))
            pool = evaluation_pool(job)
            found = run_tasks(self._workers, tasks, pool, label="compare", unit="trials")
            for name, (text, count) in left.items():
                keep(self._file((text, count)), json.loads(json.dumps(found[name])))
                kl = found[name][SMOOTHED]["kl"]
                log.info("%d raises give %.4g on the text %s.", count, kl, text)

        if runs:
            inputs = {
                "trials": [self._file(trial).name for trial in left.values()],
                "runs": [*runs],
            }
            journal = Journal(self._journal.folder / "walk", inputs)
            run_walk(self._workers, [running("target", job, journal, runs, compare)])

    def _file(self, trial: Trial) -> Path:
        text, count = trial
        raised = raising.taken(self.raises[:count])
        return self._journal.file(digest([text, raised, self._workers.device]))


def _middles(low: int, high: int, halvings: int) -> Iterator[int]:
    if halvings and low < high:
        yield (middle := (low + high) // 2)
        yield from _middles(low, middle, halvings - 1)
        yield from _middles(middle + 1, high, halvings - 1)
