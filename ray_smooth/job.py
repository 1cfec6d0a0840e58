"""Checks the settings against the model and the data, before anything slow starts."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.checkpoint.source import Source
from ray_smooth.config import Settings
from ray_smooth.corpus.chunks import Corpus
from ray_smooth.corpus.load import load_corpus
from ray_smooth.engines.base import EngineSpec, check_ranks, choose_engine
from ray_smooth.errors import SmoothError
from ray_smooth.hf import load_config, load_tokenizer
from ray_smooth.plan.families import find_architecture, language_config
from ray_smooth.plan.layout import Layout, lay_out
from ray_smooth.plan.policy import Plan, Step, make_plan
from ray_smooth.plan.stacked import Shapes, unstack_shapes
from ray_smooth.stats.store import read_manifest, stats_folder
from ray_smooth.storage import digest

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Job:
    settings: Settings
    source: Source
    shapes: Shapes
    size: int  # of the weights, in bytes
    dtype: str  # to calibrate in
    generates: bool  # False for an embedding or reward model
    layout: Layout
    plan: Plan
    corpus: Corpus | None  # None when statistics are given
    given_stats: Path | None
    notes: tuple[str, ...]

    @cached_property
    def checkpoint(self) -> Checkpoint:
        self.source.fetch_weights()
        return Checkpoint.open(self.source).unstack(self.layout.stacked)

    @property
    def tap_widths(self) -> dict[str, int]:
        return {tap.name: tap.width for tap in self.plan.taps}

    def engine(self) -> EngineSpec:
        assert self.corpus
        options, taps = self.settings.engine, self.plan.taps
        return EngineSpec(
            name=choose_engine(options, served=self.generates and all(tap.vllm for tap in taps)),
            model=self.source.folder,
            taps=taps,
            base=self.layout.base.removesuffix("."),
            dtype=self.dtype,
            ranks=options.tensor_parallel_size,
            longest=self.corpus.longest,
            seed=self.settings.seed,
            vllm_args=options.vllm_args or {},
            layers=self.layout.layers,
            experts={t.layer: self.layout.experts[t.layer] for t in taps if t.expert is not None},
            expert_rows=self.settings.calibrate.expert_rows > 0,
            widen=options.dtype == "auto",
        )

    @cached_property
    def stats_inputs(self) -> dict[str, Any]:
        """All that the statistics depend on. The engine and its size are not among it."""
        if self.given_stats:
            return dict(read_manifest(self.given_stats)["inputs"])
        assert self.corpus
        return {
            "model": self.checkpoint.stamp(),
            "data": self.corpus.digest(),
            "engine.dtype": self.dtype,
            "seed": self.settings.seed,
            **_calibration_inputs(self.settings),
        }

    @cached_property
    def search_inputs(self) -> dict[str, Any]:
        """All that the scales depend on, and so the model."""
        return self.stats_inputs | {
            "model": self.checkpoint.stamp(),
            "statistics": digest(self.stats_inputs),
            "smooth": digest([_step(step) for step in self.plan.steps]),
            "search": self.settings.search.model_dump(),
            "quant": self.settings.quant.model_dump(),
        }


def prepare(settings: Settings, source: Source) -> Job:
    config = load_config(source.folder)
    language = language_config(config)
    architecture = find_architecture(config, settings.smooth.architecture)
    if source.repo and not source.has_weights():
        headers = source.remote_headers()
    else:
        headers = {name: (e.shape, e.size) for name, e in Checkpoint.open(source).entries.items()}
    shapes = {name: shape for name, (shape, _) in headers.items()}
    layout = lay_out(architecture, language, shapes)
    shapes = dict(unstack_shapes(shapes, layout.stacked))
    check_ranks(layout.taps, settings.engine.tensor_parallel_size)

    given = stats_folder(Path(settings.stats).expanduser().resolve()) if settings.stats else None
    plan = make_plan(
        layout,
        settings.smooth,
        groups=settings.calibrate.groups,
        kv_cache=settings.quant.kv_cache is not None,
        saved_taps=_saved_taps(given, layout) if given else None,
    )
    notes = list(plan.warnings)
    corpus = None
    if given:
        notes += _ignored_settings(settings, given)
    else:
        corpus = load_corpus(settings.data, settings.seed, load_tokenizer(source.folder), language)
        notes += corpus.notes
    if language is not config:
        notes.append(
            "Only text calibrates this multimodal model, so its scales may not suit image tokens. "
            "The other towers are copied."
        )
    dtype: str = settings.engine.dtype
    if dtype == "auto":
        dtype = str(language.dtype or config.dtype or "float32").removeprefix("torch.")
    size = sum(size for _, size in headers.values())
    generates = all(name.endswith(_GENERATORS) for name in config.architectures or ())
    generates &= not (source.folder / "modules.json").exists()
    return Job(
        settings, source, shapes, size, dtype, generates, layout, plan, corpus, given, tuple(notes)
    )


def _calibration_inputs(settings: Settings) -> dict[str, Any]:
    options = settings.calibrate.model_dump(exclude={"norms", "attention", "down", "experts"})
    return {f"calibrate.{name}": value for name, value in options.items()}


def _ignored_settings(settings: Settings, stats: Path) -> list[str]:
    saved = read_manifest(stats)["inputs"]
    notes = [
        f"{key}={value} has no effect: {stats} was collected with {saved.get(key)}."
        for key, value in _calibration_inputs(settings).items()
        if saved.get(key) != value
    ]
    if settings.data.path:
        notes.append(f"data.path is not read, since the statistics come from {stats}.")
    return notes


def _saved_taps(folder: Path, layout: Layout) -> list[str]:
    saved: dict[str, int] = read_manifest(folder)["taps"]
    widths = {tap.name: tap.width for tap in layout.taps}
    for name, width in saved.items():
        if widths.get(name) != width:
            has = f"{widths[name]} there" if name in widths else "no such tap"
            raise SmoothError(
                f"stats={folder} belongs to another model: it has {width} channels at {name}, "
                f"and this model has {has}."
            )
    return list(saved)


def _step(step: Step) -> list[Any]:
    """Spelt out, so that the digest outlives changes to the classes."""
    site, ties = step.site, step.site.ties
    slices = [
        [
            p.tensor,
            p.axis,
            p.offset,
            p.scored,
            p.span.start,
            p.span.size,
            p.span.blocks,
            p.span.stride,
        ]
        for p in site.slices
    ]
    rope = [ties.rope.size, ties.rope.neighbours] if ties and ties.rope else None
    return [site.name, step.alpha, slices, ties and [ties.groups, ties.head_dim, rope]]
