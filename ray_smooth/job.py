"""Checks the settings against the model and the data, before anything slow starts."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from ray_smooth.checkpoint.reader import FLOATS, Checkpoint
from ray_smooth.checkpoint.source import Source
from ray_smooth.config import Settings
from ray_smooth.corpus.chunks import Corpus
from ray_smooth.corpus.load import Texts
from ray_smooth.engines.base import EngineSpec, check_ranks, choose_engine
from ray_smooth.errors import SmoothError
from ray_smooth.export.selection import Selection, check_exportable, select
from ray_smooth.given import Given, calibration_inputs, read_given
from ray_smooth.hf import load_config, load_tokenizer
from ray_smooth.plan.families import find_architecture, language_config
from ray_smooth.plan.layout import Layout, lay_out
from ray_smooth.plan.policy import Plan, Step, make_plan
from ray_smooth.plan.site import Site
from ray_smooth.plan.stacked import Shapes, unstack_shapes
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
    selection: Selection
    corpus: Corpus | None  # None when statistics or scales are given
    held_out: Corpus | None  # None without an evaluation
    given: Given | None
    notes: tuple[str, ...]

    @cached_property
    def checkpoint(self) -> Checkpoint:
        self.source.fetch_weights()
        return Checkpoint.open(self.source).unstack(self.layout.stacked)

    @cached_property
    def tap_widths(self) -> dict[str, int]:
        return {tap.name: tap.width for tap in self.plan.taps}

    @property
    def sites(self) -> list[Site]:
        return [step.site for step in self.plan.steps]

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
            stream=options.stream,
            trusted=self.source.trusted,
        )

    @cached_property
    def stats_inputs(self) -> dict[str, Any]:
        """All that the statistics depend on. The engine and its size are not among it."""
        if self.given:
            return self.given.inputs
        assert self.corpus
        return {
            "model": self.checkpoint.stamp(),
            "data": self.corpus.digest(),
            "engine.dtype": self.dtype,
            "seed": self.settings.seed,
            **calibration_inputs(self.settings),
        }

    @cached_property
    def search_inputs(self) -> dict[str, Any]:
        """All that the scales depend on, and so the model."""
        inputs = self.stats_inputs | {
            "model": self.checkpoint.stamp(),
            "statistics": digest(self.stats_inputs),
            "smooth": digest([_step(step) for step in self.plan.steps]),
            "search": self.settings.search.model_dump(),
            "quant": self.settings.quant.model_dump(exclude={"ignore"}),
        }
        return inputs | (
            {"scales": self.given.scales_digest} if self.given and self.given.scales else {}
        )

    @cached_property
    def export_inputs(self) -> dict[str, Any]:
        ignored = [projection.module for projection in self.selection.ignored]
        return self.search_inputs | {"quant.ignore": digest(ignored)}

    @cached_property
    def evaluation_inputs(self) -> dict[str, Any]:
        return self.export_inputs | {"evaluate": self.held_out and self.held_out.digest()}


def prepare(settings: Settings, source: Source) -> Job:
    config = load_config(source.folder, source.trusted)
    language = language_config(config)
    architecture = find_architecture(config, settings.smooth.architecture)
    headers = _headers(source)
    layout = lay_out(architecture, language, {name: shape for name, (shape, _) in headers.items()})
    shapes = unstack_shapes({name: shape for name, (shape, _) in headers.items()}, layout.stacked)

    given = read_given(settings, layout)
    if not given:
        check_ranks(layout.taps, settings.engine.tensor_parallel_size)
    elif not given.has_rows:
        search = settings.search.model_copy(update={"mode": "fixed"})
        settings = settings.model_copy(update={"search": search})
    plan = make_plan(
        layout,
        settings.smooth,
        groups=settings.calibrate.groups,
        kv_cache=settings.quant.kv_cache is not None,
        saved_taps=given.taps if given else None,
        given_scales=given.scales if given else (),
    )
    selection, observed = select(layout, settings.quant), {tap.name for tap in plan.taps}
    if settings.export:
        check_exportable(selection, shapes, observed)

    generates = all(str(name).endswith(_GENERATORS) for name in config.architectures or ())
    generates &= not (source.folder / "modules.json").exists()
    notes = [*plan.warnings, *(given.notes if given else ())]
    hindrance = selection.unobserved(observed) if generates else "The model predicts no tokens."
    evaluates = _evaluates(settings, hindrance, notes)
    tokenizer = cache(lambda: load_tokenizer(source.folder, source.trusted))
    texts = Texts(settings, tokenizer, language, calibrates=not given, evaluates=evaluates)
    notes += texts.notes
    if language is not config:
        notes.append(
            "Only text calibrates this multimodal model, so its scales may not suit image tokens. "
            "The other towers are copied."
        )
    dtype: str = settings.engine.dtype
    if dtype == "auto":
        dtype = str(language.dtype or config.dtype or "float32").removeprefix("torch.")
    return Job(
        settings=settings,
        source=source,
        shapes=shapes,
        size=sum(size for _, size in headers.values()),
        dtype=dtype,
        generates=generates,
        layout=layout,
        plan=plan,
        selection=selection,
        corpus=texts.calibration,
        held_out=texts.held_out,
        given=given,
        notes=tuple(notes),
    )


def _headers(source: Source) -> dict[str, tuple[tuple[int, ...], int]]:
    if source.repo and not source.has_weights():
        return source.remote_headers()
    entries = Checkpoint.open(source).entries
    for name, entry in entries.items():
        if entry.dtype not in FLOATS and name.endswith((".weight", ".qweight", ".weight_packed")):
            raise SmoothError(
                f"{source.folder} is already quantized: {name} is stored as {entry.dtype}. "
                "Smooth the original model."
            )
    return {name: (entry.shape, entry.size) for name, entry in entries.items()}


def _evaluates(settings: Settings, hindrance: str | None, notes: list[str]) -> bool:
    options = settings.evaluate
    # No checkpoint is published before its limit is checked.
    stages = ("plan", "all", "convert") if options.max_kl else ("plan", "all")
    if not options.samples or settings.stage not in stages:
        return False
    if hindrance and options.max_kl:
        raise SmoothError(f"evaluate.max_kl cannot be checked. {hindrance}")
    if hindrance:
        notes.append(f"There will be no evaluation. {hindrance}")
    return not hindrance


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
