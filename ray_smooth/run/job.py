"""Checks the settings against the model and the data, before anything slow starts."""

from dataclasses import dataclass
from functools import cache, cached_property

from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import Corpus
from ray_smooth.corpus.load import Texts
from ray_smooth.engines.base import EngineSpec, choose_engine
from ray_smooth.errors import SmoothError
from ray_smooth.export.selection import Selection, check_exportable, select
from ray_smooth.modeling.loading import load_config, load_tokenizer
from ray_smooth.plan import sizes
from ray_smooth.plan.configs import language_config
from ray_smooth.plan.families import find_architecture
from ray_smooth.plan.layout import Layout, lay_out
from ray_smooth.plan.policy import Plan, make_plan
from ray_smooth.plan.ranks import check_ranks
from ray_smooth.plan.site import Site
from ray_smooth.plan.stacked import Shapes, unstack_shapes
from ray_smooth.run.imported import Imported, read_imported
from ray_smooth.settings.schema import Settings

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Job:
    """The settings, checked against the model and the data, and all that follows from them."""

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
    imported: Imported | None
    notes: tuple[str, ...]

    @cached_property
    def weights(self) -> Weights:
        """The model's tensors. A hub model is downloaded at the first use."""
        self.source.fetch_weights()
        return Weights.open(self.source, self.layout.stacked)

    @property
    def publishes(self) -> bool:
        """Whether the run ends in a checkpoint."""
        settings = self.settings
        return settings.stage in ("convert", "all") and (settings.write_model or settings.export)

    @property
    def depth(self) -> int:
        return len(self.layout.layers)

    @cached_property
    def worker_memory(self) -> int:
        """What a searcher or a converter takes. It is one figure, so that one pool serves both."""
        plan, shapes = self.plan, self.shapes
        tensors = max(sizes.searcher_memory(plan, shapes), sizes.converter_memory(plan, shapes))
        return sizes.LIBRARIES + tensors

    @cached_property
    def tap_widths(self) -> dict[str, int]:
        return {tap.name: tap.width for tap in self.plan.taps}

    @property
    def sites(self) -> list[Site]:
        return [planned.site for planned in self.plan.applied]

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
            gate_up_rows={
                t.layer: self.layout.gate_up_rows[t.layer] for t in taps if t.expert is not None
            },
            expert_rows=self.settings.calibrate.expert_rows > 0,
            widen=options.dtype == "auto",
            stream=options.stream,
            trusted=self.source.trusted,
        )


def prepare(settings: Settings, source: Source) -> Job:
    config = load_config(source.folder, source.trusted)
    language = language_config(config)
    architecture = find_architecture(config, settings.smooth.architecture)
    headers = _headers(source)
    layout = lay_out(architecture, language, {name: shape for name, (shape, _) in headers.items()})
    shapes = unstack_shapes({name: shape for name, (shape, _) in headers.items()}, layout.stacked)

    imported = read_imported(settings, layout)
    if not imported:
        check_ranks(layout.taps, settings.engine.tensor_parallel_size)
    elif not imported.has_rows:
        search = settings.search.model_copy(update={"mode": "fixed"})
        settings = settings.model_copy(update={"search": search})
    plan = make_plan(
        layout,
        settings.smooth,
        groups=settings.calibrate.groups,
        kv_cache=settings.quant.kv_cache is not None,
        saved_taps=imported.taps if imported else None,
        given_scales=imported.scales if imported else (),
    )
    selection, observed = select(layout, settings.quant), {tap.name for tap in plan.taps}
    if settings.export:
        check_exportable(selection, shapes, observed)

    generates = all(str(name).endswith(_GENERATORS) for name in config.architectures or ())
    generates &= not (source.folder / "modules.json").exists()
    notes = [*plan.warnings, *(imported.notes if imported else ())]
    obstacle = selection.unobserved(observed) if generates else "The model predicts no tokens."
    evaluates = _evaluates(settings, obstacle, notes)
    tokenizer = cache(lambda: load_tokenizer(source.folder, source.trusted))
    texts = Texts(settings, tokenizer, language, calibrates=not imported, evaluates=evaluates)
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
        imported=imported,
        notes=tuple(notes),
    )


def _headers(source: Source) -> dict[str, tuple[tuple[int, ...], int]]:
    if source.repo and not source.has_weights():
        return source.remote_headers()
    weights = Weights.open(source)
    weights.refuse_quantized()
    return {name: (shape, weights.shards.size([name])) for name, shape in weights.shapes.items()}


def _evaluates(settings: Settings, obstacle: str | None, notes: list[str]) -> bool:
    options = settings.evaluate
    # No checkpoint is published before its limit is checked.
    stages = ("plan", "all", "convert") if options.max_kl else ("plan", "all")
    if not options.samples or settings.stage not in stages:
        return False
    if obstacle and options.max_kl:
        raise SmoothError(f"evaluate.max_kl cannot be checked. {obstacle}")
    if obstacle:
        notes.append(f"There will be no evaluation. {obstacle}")
    return not obstacle
