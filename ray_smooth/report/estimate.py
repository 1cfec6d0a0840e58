"""How long a job will take: each stage's work, from the model's shapes, at a machine's rates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Self

from ray_smooth.corpus.prompts import Prompt
from ray_smooth.export.size import weight_count
from ray_smooth.gradients.text import gradient_text
from ray_smooth.plan import sizes
from ray_smooth.plan.configs import language_config
from ray_smooth.report.disk import disk, folders_of
from ray_smooth.run.job import Job
from ray_smooth.run.writing import writer
from ray_smooth.stages.trials import HALVINGS, SIZES
from ray_smooth.utils.progress import size

STORAGE = 2e9  # bytes a second, for all the workers together

# The bytes of memory traffic for each weight, and the launches for each matrix, as
# benchmarks/counts.py counts them. "run" is the mean of the evaluation's models.
_BY_WEIGHT = {"decode": 35, "search": 300, "round": 1300, "run": 115, "convert": 380, "rotate": 400}
_BY_MATRIX = {"decode": 8, "search": 80, "round": 265, "run": 34, "convert": 145, "rotate": 100}
_BY_ACTIVATION = {
    "calibrate": 16,
    "run": 60,
    "weigh": 100,
}  # bytes, for each output of a linear layer
_SEARCH_FLOPS = 8000  # for each weight
_LAYER_LAUNCHES = 60  # for one step of generating
_TORCH_LAUNCHES = 17  # for each column of GPTQ, where there is no Triton
_SITE_SECONDS = 0.11  # of Python's own work for each site, over all the stages


@dataclass(frozen=True)
class Work:
    storage: float = 0  # bytes read and written
    copied: float = 0  # bytes between the host and the device
    narrow_flops: float = 0  # in 16 bits
    wide_flops: float = 0
    traffic: float = 0  # bytes of the device's memory, read and written
    launches: float = 0

    def __add__(self, other: Self) -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(times * amount for amount in astuple(self)))


@dataclass(frozen=True)
class Rates:
    """How much of each kind of `Work` one GPU or one core does in a second."""

    copied: float
    narrow_flops: float
    wide_flops: float
    traffic: float
    launches: float

    def computing(self, work: Work) -> float:
        """In seconds, if nothing overlaps."""
        pairs = zip(astuple(work)[1:], astuple(self), strict=True)
        return sum(float(amount / rate) for amount, rate in pairs)

    def __str__(self) -> str:
        narrow, wide = (size(rate)[:-1] for rate in (self.narrow_flops, self.wide_flops))
        return (
            f"that each does {narrow}FLOP/s in 16 bits and {wide}FLOP/s in 32, moves "
            f"{size(self.traffic)}/s of its memory, and takes {1e6 / self.launches:.0f} µs a launch"
        )


H100 = Rates(copied=10e9, narrow_flops=300e12, wide_flops=40e12, traffic=2e12, launches=125e3)
CORE = Rates(copied=10e9, narrow_flops=70e9, wide_flops=70e9, traffic=10e9, launches=100e3)


@dataclass(frozen=True)
class Machine:
    name: str
    device: str
    count: int
    memory: int  # of each device
    rates: Rates
    start: float  # the seconds that starting and publishing take


def gpus(count: int, memory: int) -> Machine:
    return Machine(f"{count} GPUs as fast as H100s", "cuda", count, memory, H100, start=180)


def cores(count: int, memory: int) -> Machine:
    return Machine(f"this machine's {count} cores", "cpu", count, memory, CORE, start=40)


def stage_seconds(job: Job, machine: Machine) -> dict[str, float]:
    """For a fresh run, if reading and computing never overlap."""
    count = min(machine.count, job.depth) if machine.device == "cuda" else machine.count
    seconds = {
        stage: work.storage / STORAGE + machine.rates.computing(work) / count
        for stage, work in _Amounts(job, machine).by_stage()
    }
    return seconds | {"the rest": machine.start + _SITE_SECONDS * len(job.sites) / count}


class _Amounts:
    def __init__(self, job: Job, machine: Machine) -> None:
        self._job, self._machine = job, machine
        self._disk = disk(job, folders_of(job), machine.device)
        linear = job.layout.projections
        self._weights, self._matrices = weight_count(linear, job.shapes), len(linear)
        self._active = sum(p.share * math.prod(p.shape(job.shapes)) for p in linear)
        self._outputs = sum(p.share * p.shape(job.shapes)[0] for p in linear)
        self._rows, self._levels = (self._disk.get(k, 0) for k in ("sampled rows", "the levels"))
        self._gradients = self._disk.get("the gradients", 0)
        self._read = _moving(job.size if job.rotation else job.stored_size)

    def by_stage(self) -> Iterator[tuple[str, Work]]:
        """A walk's reading counts for its first stage."""
        job, read = self._job, self._read
        machine, prompts = self._machine, job.texts.prompts
        if prompts and (engine := writer(job, prompts, machine.device, machine.memory)):
            yield "generate", read + self._write(prompts, engine.chunk_sequences)
        if job.rotation:
            yield "rotate", _moving(job.stored_size + 2 * job.size) + self._each("rotate")
        if job.corpus:
            work = read + self._calibrate(job.corpus.tokens, len(job.corpus.chunks))
            yield "calibrate", work + self._weigh() if job.settings.calibrate.gradients else work
        solving = Work(wide_flops=_SEARCH_FLOPS * self._weights)
        yield (
            "search",
            read + _moving(self._rows + self._gradients) + self._each("search") + solving,
        )
        if job.selection.rounded:
            yield "round", _moving(self._rows + self._levels) + self._round()
        walk = read + _moving(self._levels)
        if job.held_out:
            yield from self._on_held_out(job.held_out.tokens, walk)
        if written := sum(self._disk.get(key, 0) for key in ("the model", "the export")):
            writing = _moving(written) + Work(storage=written) + self._each("convert")
            yield "convert", writing if job.held_out else writing + walk

    def _each(self, kind: str) -> Work:
        """Something that is done to every matrix."""
        return Work(
            traffic=_BY_WEIGHT[kind] * self._weights, launches=_BY_MATRIX[kind] * self._matrices
        )

    def _states(self, tokens: int, value_bytes: int) -> Work:
        job = self._job
        each = tokens * language_config(job.config).hidden_size * value_bytes
        return Work(storage=job.depth * min(each, job.layer_bytes / 4), copied=3 * job.depth * each)

    def _write(self, prompts: Sequence[Prompt], at_once: int) -> Work:
        """Each step reads all the weights, for one token of each sequence in its batch."""
        tokens, job = sum(prompt.room for prompt in prompts), self._job
        steps = max(tokens / at_once, *(prompt.room for prompt in prompts))
        each = Work(traffic=job.size, launches=_LAYER_LAUNCHES * job.depth)
        return each * steps + Work(narrow_flops=2 * self._active * tokens)

    def _calibrate(self, tokens: int, chunks: int) -> Work:
        traffic = _BY_ACTIVATION["calibrate"] * self._outputs * tokens
        work = Work(2 * self._rows, narrow_flops=2 * self._active * tokens, traffic=traffic)
        if self._job.engine(self._machine.device, self._machine.memory).stream:
            work += self._each("decode") * chunks + self._states(tokens, 2)
        return work

    def _weigh(self) -> Work:
        """Forward, and then forward and backward. A streamed calibration shares the first read."""
        job, config = self._job, language_config(self._job.config)
        assert job.corpus
        text = gradient_text(job.corpus)
        tokens, head = sum(one.tokens for one in text), config.hidden_size * config.vocab_size
        is_shared = job.engine(self._machine.device, self._machine.memory).stream
        work = self._read * (1 if is_shared else 2) + self._each("decode") * (3 * len(text))
        work += _moving(2 * self._gradients) + self._states(tokens, 2) * 4
        return work + Work(
            narrow_flops=tokens * (8 * self._active + 4 * head),
            wide_flops=2 * tokens * sizes.covariance_values(job.layout, job.shapes),
            traffic=tokens * _BY_ACTIVATION["weigh"] * self._outputs,
        )

    def _round(self) -> Work:
        """GPTQ takes 3 O C² for a matrix. A tap of R rows takes 2 R C² + C³ / 3 for its H."""
        job, options = self._job, self._job.settings.calibrate
        rounded = job.selection.rounded
        shapes = {p: p.shape(job.shapes) for p in rounded if job.selection.compensates(p)}
        widths = {p.tap: width for p, (_, width) in shapes.items()}
        routed = {tap.name for tap in job.plan.taps if tap.expert is not None}
        flops = sum(3 * outputs * width**2 for outputs, width in shapes.values())
        for tap, width in widths.items():
            rows = options.expert_rows if tap in routed else options.sampled_rows
            flops += 2 * rows * width**2 + width**3 // 3
        work = self._each("round") * (weight_count(rounded, job.shapes) / self._weights)
        if self._machine.device == "cpu":  # which stacks about eight experts' inputs
            columns = sum(width / (8 if tap in routed else 1) for tap, width in widths.items())
            work += Work(launches=_TORCH_LAUNCHES * columns)
        return work + Work(wide_flops=flops, traffic=flops / 64)  # each panel reads all the errors

    def _on_held_out(self, tokens: int, walk: Work) -> Iterator[tuple[str, Work]]:
        job, config = self._job, language_config(self._job.config)
        run = self._each("run") * math.ceil(tokens / sizes.PARCEL_TOKENS) + self._states(tokens, 4)
        run += Work(
            wide_flops=2 * tokens * (self._active + config.hidden_size * config.vocab_size),
            traffic=tokens * (_BY_ACTIVATION["run"] * self._outputs + 40 * config.vocab_size),
        )
        # It walks three times for each part of the text, and a backward pass costs about two.
        blame = walk * (3 * math.ceil(tokens / sizes.ATTRIBUTED_TOKENS)) + run * 5
        if job.settings.quant.max_size and not job.settings.quant.target_kl:
            yield "target", blame * 3 + walk
        if job.settings.quant.target_kl:
            halvings = HALVINGS[self._machine.device]
            walks = math.ceil(math.log2(SIZES) / halvings)
            yield "target", blame * 2 + walk * (walks + 2) + run * (walks * (2**halvings - 1) + 5)
        yield "evaluate", walk + run * 4
        if job.rivals:
            yield "compare", (walk + run) * len(job.rivals)
        if job.settings.evaluate.sensitivity:
            yield "sensitivity", blame


def _moving(count: float) -> Work:
    """So many bytes, between the storage and a device."""
    return Work(storage=count, copied=count)
