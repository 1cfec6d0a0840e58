"""A target's trials: the model's figures with one of a list of choices, from the smallest on."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ray_smooth.corpus.chunks import Corpus
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.layerwise import Outputs, Run
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED
from ray_smooth.export.raising import Raised
from ray_smooth.export.selection import Selection
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.stages.measuring import evaluation_pool, running
from ray_smooth.stages.tasks import Task, Workers, run_tasks
from ray_smooth.stages.walking import run_walk
from ray_smooth.streaming.states import State
from ray_smooth.utils.keeping import keep, kept
from ray_smooth.utils.progress import size
from ray_smooth.utils.records import Record, digest

log = logging.getLogger(__name__)

# A walk tries all that so many halvings could ask for. On a CPU, trials outweigh the reading.
HALVINGS = {"cpu": 1, "cuda": 3}
SIZES = 256  # that there is a choice for

Trial = tuple[str, int]  # the name of a text, and the number of a choice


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
        self.choices: Sequence[Raised] = [{}]

    def figures(self, text: str, count: int) -> Record:
        self.run([(text, count)])
        return kept(self._file((text, count)))

    def least(self, text: str, low: int, suffices: Callable[[Record], bool]) -> int:
        """The first choice from `low` on that suffices, by halving. The last, if no other does."""
        high = len(self.choices) - 1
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
        job = self._job
        left = {
            f"choice {n} {text}": (text, n) for text, n in trials if not kept(self._file((text, n)))
        }
        runs = {}
        for name, (text, count) in left.items():
            selection = job.ladder.apply(self.choices[count])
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
                kl, raised = found[name][SMOOTHED]["kl"], self.choices[count]
                taken = size(job.ladder.model.export_bytes(job.ladder.apply(raised)))
                log.info(
                    "%d raises, in %s, give %.4g on the text %s.", len(raised), taken, kl, text
                )

        if runs:
            inputs = {
                "trials": [self._file(trial).name for trial in left.values()],
                "runs": [*runs],
            }
            journal = Journal(self._journal.folder / "walk", inputs)
            run_walk(self._workers, [running("target", job, journal, runs, compare)])

    def _file(self, trial: Trial) -> Path:
        text, count = trial
        return self._journal.file(digest([text, self.choices[count], self._workers.device]))


def _middles(low: int, high: int, halvings: int) -> Iterator[int]:
    if halvings and low < high:
        yield (middle := (low + high) // 2)
        yield from _middles(low, middle, halvings - 1)
        yield from _middles(middle + 1, high, halvings - 1)
