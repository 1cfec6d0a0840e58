"""Runs the real stages in this process, for tests that need no cluster."""

import math
import pickle
import uuid
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from ray_smooth import api, load_stats
from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.source import find_source
from ray_smooth.engines.rank import Rank
from ray_smooth.pipeline import Shared
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output
from ray_smooth.run.prepare import prepare
from ray_smooth.settings.schema import compose
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stages import convert
from ray_smooth.stages.calibrate import Calibrate
from ray_smooth.stages.converter import Converter
from ray_smooth.stages.evaluate import Evaluate
from ray_smooth.stages.round import Round
from ray_smooth.stages.search import Search
from ray_smooth.stages.target import Target
from ray_smooth.stages.tasks import run_chunks
from ray_smooth.stages.walker import Walker
from ray_smooth.stages.walking import run_walk
from ray_smooth.stats.reduction import Reduction
from ray_smooth.utils.devices import kind_of
from ray_smooth.utils.notes import collecting
from ray_smooth.utils.records import read_record
from tests.device import DEVICE

SMALL = {"engine": "transformers", "data.samples": 12, "data.length": 128, "calibrate.rows": 256}
SMALL |= {"evaluate.samples": 0, "data.generate": False}
# Most tests need no export, no GPTQ for 8 bits and no gradients, which would double their time.
QUICK = {"export": False, "quant.rounding": "gptq_4bit", "calibrate.gradients": False}


def sent(value):
    """A copy, as another process would get it."""
    return pickle.loads(pickle.dumps(value))


class InProcess:
    """`Workers` without Ray. `ran` has the names of its tasks, and of each visit of a walk."""

    retries, memory = 0, math.inf

    def __init__(self, count=1, device=DEVICE):
        self.ran, self._count, self._device = [], count, device
        self.device = kind_of(device)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def begin(self, run, cluster):
        pass

    def check_storage(self, files, output):
        pass

    def set_metric(self, name, value, stage="all"):
        pass

    def before(self, task):
        """For a test that watches or disturbs the tasks."""

    def run(self, tasks, pool, done):
        for task in tasks:
            self.before(task)
            self.ran.append(task.name)
            function, args = sent((task.function, task.args))
            done(task, sent(function(*args, self._device)))

    def walk(self, route, pool, done):
        tasks, states = route(), {}
        walkers = [Walker(self._device) for _ in range(self._count)]
        for index, task in enumerate(tasks):
            self.before(task)
            self.ran += [f"{part} {task.place}" for part in task.visits]
            walker, following = walkers[index % self._count], tasks[index + self._count :][:1]
            walker.begin(*sent((task, following[0] if following else None)))
            for lane in task.lanes:
                states[lane] = sent(walker.advance(lane, states.get(lane)))
            done(task, sent(walker.finish()))

    def write(self, kind, engine, replicas, tasks, done):
        rank = kind(sent(engine), 0, self._device.type, torch.get_num_threads(), None, None)
        for task in tasks:
            self.before(task)
            self.ran.append(task.name)
            done(task, sent(task.function(rank, *sent(task.args))))

    def collect(self, calibration):
        folder, threads = calibration.folder, torch.get_num_threads()
        rank = Rank(sent(calibration.engine), 0, self._device.type, threads, folder, None)
        reduction = Reduction(*calibration.reduction_arguments)

        def execute(tasks, done):
            for task in tasks:
                self.ran.append(task.name)
                reduction.add(task.args[0].number, 0, task.function(rank, *task.args))
                done(task, None)

        run_chunks(self, calibration, reduction.resume(), execute)
        return reduction.save(folder, calibration.manifest)


class Killed(InProcess):
    """Stops the job, as Ctrl-C does, before the first task whose name starts so."""

    def __init__(self, name, **options):
        super().__init__(**options)
        self._name = name

    def before(self, task):
        if task.name.startswith(self._name):
            raise KeyboardInterrupt


def with_notes(make, *arguments):
    """What `make` returns, with the notes that it made as its `notes`."""
    with collecting() as notes:
        made = make(*arguments)
    vars(made)["notes"] = notes
    return made


def plan(model, config=None, **settings):
    options = compose({"model": model, **SMALL, **QUICK, **settings}, config)
    return with_notes(prepare, options, find_source(str(model), options.trust_remote_code))


def run(model, folder, config=None, workers=None, **settings):
    """The whole job, with an export and GPTQ only where the settings ask for them."""
    return by_default(model, folder, config, workers, **QUICK | settings)


def by_default(model, folder, config=None, workers=None, **settings):
    """The whole job on a little text, as `ray_smooth.smooth` runs it."""
    options = compose({"model": model, "output_dir": folder, **SMALL, **settings}, config)
    return api.run(options, Shared(workers or InProcess()))


def smooth(model, folder, config=None, **settings):
    """Writes `folder`/model and any export, and returns the job, its statistics and its scales."""
    run(model, folder, config, stage="convert", **settings)
    scales = load_file(folder / "scales.safetensors")
    return plan(model, config, **settings), load_stats(folder), scales


def _stages(job, folder):
    output = Output(folder, job.source.folder)
    scales = Search(job, output, Calibrate(job, output))
    target = Target(job, output, Round(job, output, scales))
    return scales.stats, scales, Evaluate(job, output, convert.Convert(job, output, target), {})


def calibrate(job, folder):
    """Writes `folder`/stats."""
    _stages(job, folder)[0].run(InProcess())
    return load_stats(folder)


def search(job, folder):
    _stages(job, folder)[1].run(InProcess())
    return load_file(folder / "scales.safetensors")


def evaluate(job, folder):
    _stages(job, folder)[2].run(InProcess())
    return read_record(folder / "evaluation.json")


def save_scales(scales, folder):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(scales, folder / "scales.safetensors", {"format_version": "1"})
    return folder / "scales.safetensors"


def convert_sites(job, scales, folder, sites, workers=None):
    """Writes and gates the shards alone, with these sites in place of the plan's."""
    workers = workers or InProcess()
    writer.create_shards(job.weights.shards, folder)
    folds = SavedFolds.open(save_scales(scales, folder.parent), sites)
    converter = Converter(job.weights, folds, replace(job.weights.shards, folder=folder))
    journal = Journal(folder.with_suffix(".journal"), {"run": uuid.uuid4().hex})
    run_walk(workers, [convert.converting(workers, job, converter, journal, lambda *_: None)])
