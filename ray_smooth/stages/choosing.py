"""Chooses the units that get more bits: by their measured losses, and for a target by trials."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ray_smooth.corpus.chunks import Corpus
from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.predictions import SMOOTHED
from ray_smooth.export.raising import Choice, Raised
from ray_smooth.export.selection import Selection
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.run.saved import Origin
from ray_smooth.stages.measuring import unit_losses
from ray_smooth.stages.tasks import Workers
from ray_smooth.stages.trials import SIZES, Trials
from ray_smooth.utils.records import Record, StageRecord

_WIDEST_MARGIN = 1.15  # a few sequences give an interval too wide to aim by
_PLOTTED = 48  # sizes


class Measured(StageRecord):
    """Each unit's part of the loss. They serve any target and any size of the same origin."""

    losses: dict[str, float]
    losses_at_8: dict[str, float]


class Chooser:
    """Its results are the content of target.json. `origin` is that of the units' losses."""

    def __init__(
        self,
        workers: Workers,
        job: Job,
        evaluator: Callable[[Corpus, Selection], Evaluator],
        origin: Origin,
        earlier: Measured | None,
    ) -> None:
        self._workers, self._job, self._quant = workers, job, job.settings.quant
        self._evaluator, self._origin, self._earlier = evaluator, origin, earlier

    def for_size(self) -> Record:
        measured = self._measure()
        assert self._quant.max_size
        (choice,) = self._best(measured, [self._quant.max_size])
        return {"raised": choice.raised} | self._shown(measured, choice)

    def for_target(self, journal: Journal) -> Record:
        """One text measures the units, a second says how much to raise, and a third confirms it."""
        job, target, limit = self._job, self._quant.target_kl, self._quant.max_size
        assert job.texts.for_target
        assert job.held_out
        assert target
        texts = {"to choose on": job.texts.for_target[1], "to confirm on": job.held_out}
        trials = Trials(self._workers, job, journal, self._evaluator, texts)
        chosen_on, confirmed_on = (partial(trials.figures, text) for text in texts)
        trials.run([(text, 0) for text in texts])
        measured, choices = None, []
        if _with_margin(chosen_on(0)) > target or _kl(confirmed_on(0)) > target:
            measured = self._measure()
            choices = self._best(measured, self._sizes(SIZES, limit))
            trials.choices = [{}, *(one.raised for one in choices[1:])]

        most = len(trials.choices) - 1
        count = trials.least("to choose on", 0, lambda figures: _with_margin(figures) <= target)
        first_kl = _kl(confirmed_on(count))
        if first_kl > target:
            if (best := _kl(confirmed_on(most))) > target:
                how = "within quant.max_size" if limit else "with nearly every module unquantized"
                raise SmoothError(
                    f"quant.target_kl={target:g} cannot be met. The best KL divergence is "
                    f"{best:.3g}, {how}. Set a target above that, and the same command goes on "
                    "from the saved scales."
                )
            count = trials.least("to confirm on", count + 1, lambda figures: _kl(figures) <= target)
        found = {
            "raised": trials.choices[count],
            "chosen_kl": _kl(chosen_on(count)),
            "first_kl": first_kl,
            "confirmed": first_kl <= target,
        }
        return found | (self._shown(measured, choices[count]) if measured else {})

    def _measure(self) -> Measured:
        """A large error makes the parts of small ones noisy, so each rung has a pass of its own."""
        job, origin, earlier = self._job, self._origin, self._earlier
        if earlier and not (origin.changes(earlier) or origin.outdates(earlier)):
            return earlier
        assert job.texts.for_target
        text, at_8 = job.texts.for_target[0], job.ladder.to_eight_bits

        def parts(raised: Raised) -> dict[str, float]:
            return unit_losses(self._workers, job, self._evaluator(text, job.ladder.apply(raised)))

        ends = {unit: one for unit, one in at_8.items() if job.selection.units[unit][0].is_end}
        losses = parts(ends)
        losses_at_8 = parts(at_8) if at_8 != ends else losses
        if ends:
            of_ends = parts({unit: one for unit, one in at_8.items() if unit not in ends})
            losses = losses | {unit: of_ends[unit] for unit in ends}
        return Measured(**origin.record(), losses=losses, losses_at_8=losses_at_8)

    def _sizes(self, count: int, limit: int | None = None) -> list[int]:
        """From the least to the largest, closer together where they are small."""
        ladder = self._job.ladder
        least = ladder.model.export_bytes(ladder.selection)
        most = ladder.model.export_bytes(ladder.apply(dict.fromkeys(ladder.selection.units)))
        room = (limit or 2 * most - least) - least
        return [least + round(room * share**2) for share in np.linspace(0, 1, count)]

    def _best(self, measured: Measured, sizes: Sequence[int]) -> list[Choice]:
        return self._job.ladder.best(measured.losses, measured.losses_at_8, sizes)

    def _shown(self, measured: Measured, choice: Choice) -> Record:
        choices = [choice, *self._best(measured, self._sizes(_PLOTTED))]
        curve = sorted({(float(one.size), one.loss) for one in choices})
        return {"measured": measured.model_dump(), "curve": curve}


def _kl(figures: Record) -> float:
    return figures[SMOOTHED]["kl"]


def _with_margin(figures: Record) -> float:
    """The top of the KL divergence's interval, which other text is unlikely to exceed."""
    top, intervals = _WIDEST_MARGIN * _kl(figures), figures.get("intervals")
    return min(top, intervals[SMOOTHED]["kl"][1]) if intervals else top
