"""Checks the settings against the model and the data, before anything slow starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ray_smooth.checkpoint.fold import edits_by_tensor
from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import Corpus
from ray_smooth.corpus.load import Texts
from ray_smooth.engines.base import EngineSpec, choose_engine, vllm_device
from ray_smooth.errors import SmoothError
from ray_smooth.export.kept import rounded_twice, with_kept
from ray_smooth.export.schemes import site_schemes
from ray_smooth.export.selection import Selection, select
from ray_smooth.export.servable import check_exportable, loader_warnings
from ray_smooth.modeling.fit import check_fit
from ray_smooth.modeling.loading import load_config, model_class, own_class_name
from ray_smooth.modeling.tokenizer import load_tokenizer
from ray_smooth.plan import sizes
from ray_smooth.plan.configs import attention_kernel, language_config, own_classes, suits_any_vllm
from ray_smooth.plan.families import find_architecture, is_built_in
from ray_smooth.plan.layout import Layout, lay_out
from ray_smooth.plan.policy import Plan, make_plan
from ray_smooth.plan.ranks import check_ranks
from ray_smooth.plan.site import Site
from ray_smooth.plan.stacked import Shapes
from ray_smooth.run.imported import Imported, read_imported
from ray_smooth.scales.quantizers import Scheme
from ray_smooth.settings.schema import Settings
from ray_smooth.utils.records import digest, file_digest

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Job:
    """The settings, checked against the model and the data, and all that follows from them."""

    settings: Settings
    source: Source
    config: Any  # transformers'
    shapes: Shapes
    size: int  # of the weights, in bytes
    stored_size: int  # the same before a quantized source is decoded
    dtype: str  # to calibrate in
    generates: bool  # False for an embedding or reward model
    layout: Layout
    plan: Plan
    selection: Selection
    texts: Texts
    check_text: Corpus | None  # for the whole-model check; None if nothing is published
    imported: Imported | None
    discovered: str | None  # the text of an architecture file, if no family or file was there
    notes: tuple[str, ...]

    @cached_property
    def weights(self) -> Weights:
        """The model's tensors. A hub model is downloaded at the first use."""
        self.source.fetch_weights()
        return Weights.open(self.source, self.layout.stacked)

    @property
    def corpus(self) -> Corpus | None:
        """The calibration text. None when statistics or scales are given."""
        return self.texts.calibration

    @property
    def held_out(self) -> Corpus | None:
        """None without an evaluation."""
        return self.texts.held_out

    @property
    def publishes(self) -> bool:
        """Whether the run ends in a checkpoint."""
        return _publishes(self.settings)

    @cached_property
    def weights_digest(self) -> str:
        """Tells this model from one whose files have the same sizes and times."""
        content, source = self.weights.shards.content_digest(), self.source
        code = sorted(source.folder.glob("*.py")) if own_class_name(self.config) else []
        return digest([content, *map(file_digest, code)])

    @property
    def base(self) -> str:
        """transformers' name for the base model."""
        return self.layout.base.removesuffix(".")

    @cached_property
    def evaluator_memory(self) -> int:
        """What a worker takes for the evaluation and the whole-model check. 0 without either."""
        lengths = [
            [sum(one) for chunk in text.chunks for one in zip(*chunk.lengths.values(), strict=True)]
            if text
            else []
            for text in (self.held_out, self.check_text)
        ]
        if not any(lengths):
            return 0
        fused = model_class(self.config, self.generates)._supports_sdpa
        eager = not fused or attention_kernel(self.config) == "eager"
        config = language_config(self.config)
        return sizes.evaluator_memory(
            self.layout, self.shapes, config, lengths[0], sum(lengths[1]), eager
        )

    @property
    def depth(self) -> int:
        return len(self.layout.layers)

    @cached_property
    def worker_memory(self) -> int:
        """What a searcher, a rounder or a converter takes. So one pool can serve them all."""
        plan, shapes = self.plan, self.shapes
        tensors = max(sizes.searcher_memory(plan, shapes), sizes.converter_memory(plan, shapes))
        return sizes.LIBRARIES + max(tensors, self.rounder_memory)

    @cached_property
    def rounder_memory(self) -> int:
        rows = self.settings.calibrate.sampled_rows
        return sizes.rounder_memory(self.selection.rounded, self.shapes, rows)

    @cached_property
    def site_schemes(self) -> Mapping[str, Scheme]:
        return site_schemes(self.layout, self.settings.quant, self.sites)

    @cached_property
    def tap_widths(self) -> dict[str, int]:
        return {tap.name: tap.width for tap in self.plan.taps}

    @property
    def sites(self) -> list[Site]:
        return [planned.site for planned in self.plan.applied]

    @property
    def runs_on_vllm(self) -> bool:
        return self.generates and all(tap.vllm for tap in self.plan.taps)

    def engine(self, device: str | None = None) -> EngineSpec:
        """The engine to calibrate with. `device` is the collectors' kind, once that is known."""
        assert self.corpus
        taps = self.plan.taps
        # vLLM would run its own class in place of the model's own code, and it has kernels for
        # a quantized source only on some hardware.
        preferred = not own_class_name(self.config) and not self.source.quantization()
        preferred &= suits_any_vllm(language_config(self.config)) and not self.layout.derives_vllm
        name = choose_engine(self.settings.engine, self.runs_on_vllm, preferred, device)
        return replace(
            self.engine_for(name, self.corpus),
            taps=taps,
            gate_up_rows={
                t.layer: self.layout.gate_up_rows[t.layer] for t in taps if t.expert is not None
            },
        )

    def engine_for(self, name: str, text: Corpus) -> EngineSpec:
        """An engine that can run this text through the source model, and observes nothing."""
        options = self.settings.engine
        return EngineSpec(
            name=name,
            model=self.source.folder,
            taps=(),
            base=self.base,
            dtype=self.dtype,
            ranks=options.tensor_parallel_size,
            longest=text.longest,
            seed=self.settings.seed,
            vllm_args=options.vllm_args or {},
            layers=self.layout.layers,
            expert_rows=self.settings.calibrate.expert_rows > 0,
            widen=options.dtype == "auto",
            stream=options.stream,
            trusted=self.source.trusted,
            chunk_tokens=max(chunk.tokens for chunk in text.chunks),
            chunk_sequences=max(len(chunk.streams["source"]) for chunk in text.chunks),
            size=self.stored_size,
        )


def prepare(
    settings: Settings,
    source: Source,
    records: Sequence[Any] | None = None,
    copies: Mapping[str, str] | None = None,
) -> Job:
    """`records` stand in for `data.path`. `copies` has the local path of any URL of text."""
    config = load_config(source.folder, source.trusted)
    language = language_config(config)
    file, discovered = settings.smooth.architecture, None
    architecture = find_architecture(config, file) if file or is_built_in(config) else None
    headers = Weights.headers(source)
    headers.refuse_quantized()
    if architecture is None:
        # Its imports take seconds, which a built-in family's job and every actor can spare.
        from ray_smooth.discovery.discover import discover, unseen_weights

        discovered = discover(config, {name: headers.shapes[name] for name in headers.dtypes})
        architecture = discovered.architecture
    layout = lay_out(architecture, language, headers.shapes)
    entries = headers.shards.unstack(layout.stacked).entries
    shapes = {name: entry.shape for name, entry in entries.items()}

    selection = select(layout, settings.quant)
    if settings.calibrate.rows is None:
        compensates = any(map(selection.compensates, selection.rounded))
        settings = with_rows(settings, sizes.default_rows(language.hidden_size, compensates))
    imported = read_imported(settings, layout)
    if not imported:
        check_ranks(layout.taps, settings.engine.tensor_parallel_size)
    elif not imported.has_rows:
        search = settings.search.model_copy(update={"mode": "fixed"})
        settings = settings.model_copy(update={"search": search})
    exports = settings.export or settings.stage == "round"  # levels are made for a later export
    plan = make_plan(
        layout,
        settings.smooth,
        groups=settings.calibrate.groups,
        kv_cache=settings.quant.kv_cache is not None,
        saved_taps=imported.taps if imported else None,
        given_scales=imported.scales if imported else (),
        exports=exports,
    )
    if headers.is_decoded:
        selection = with_kept(selection, entries, edits_by_tensor(p.site for p in plan.applied))
    observed = {tap.name for tap in plan.taps}
    notes = [*plan.warnings, *(imported.notes if imported else ())]
    if discovered:
        notes += [_discovery_note(settings, config), *unseen_weights(layout, shapes)]
    if exports:
        check_exportable(selection, layout.taps, shapes, observed)
        notes += [*loader_warnings(selection, language), *rounded_twice(selection, entries)]

    generates = all(str(name).endswith(_GENERATORS) for name in config.architectures or ())
    generates &= not (source.folder / "modules.json").exists()
    check_fit(config, layout.layers, shapes, head=generates)
    obstacle = selection.unobserved(observed) if generates else "The model predicts no tokens."
    evaluates = _evaluates(settings, obstacle, notes)
    if settings.evaluate.served:
        _check_served(language)
    tokenizer = cache(lambda: load_tokenizer(source))
    stored = imported.text if imported else None
    texts = Texts(
        _with_copies(settings, copies or {}),
        tokenizer,
        language,
        not imported,
        evaluates,
        records,
        stored,
    )
    if imported and records is not None:
        notes.append("The given records are not read, since there is no calibration.")
    check_text = texts.for_check() if _publishes(settings, "plan") else None
    notes += texts.notes
    if own_classes(None, getattr(config, "auto_map", None)) and not own_class_name(config):
        notes.append(
            f"The folds are checked against transformers' {config.model_type}, which has replaced "
            "the code that the model's auto_map names."
        )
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
        config=config,
        shapes=shapes,
        size=headers.shards.size(),
        stored_size=headers.shards.stored_size(),
        dtype=dtype,
        generates=generates,
        layout=layout,
        plan=plan,
        selection=selection,
        texts=texts,
        check_text=check_text,
        imported=imported,
        discovered=discovered.source_code if discovered else None,
        notes=tuple(notes),
    )


def with_rows(settings: Settings, rows: int) -> Settings:
    calibrate = settings.calibrate.model_copy(update={"rows": rows})
    return settings.model_copy(update={"calibrate": calibrate})


def _with_copies(settings: Settings, copies: Mapping[str, str]) -> Settings:
    sections: dict[str, Any] = {"data": settings.data, "evaluate": settings.evaluate}
    local = {
        name: section.model_copy(update={"path": copies[section.path]})
        for name, section in sections.items()
        if section.path in copies
    }
    return settings.model_copy(update=local)


def _check_served(config: Any) -> None:
    if config.is_encoder_decoder:
        raise SmoothError("evaluate.served cannot be checked for an encoder-decoder.")
    if not vllm_device():
        raise SmoothError("evaluate.served needs vLLM. Install ray-smooth with its vllm extra.")


def _discovery_note(settings: Settings, config: Any) -> str:
    file = Path(settings.output_dir or "<output_dir>", "architecture.py")
    return (
        f"No family describes {config.model_type!r}, so its folds were discovered. A run writes "
        f"them to {file}, which you can edit and name in smooth.architecture."
    )


def _publishes(settings: Settings, *more_stages: str) -> bool:
    writes = settings.write_model or settings.export
    return writes and settings.stage in ("convert", "all", *more_stages)


def _evaluates(settings: Settings, obstacle: str | None, notes: list[str]) -> bool:
    options = settings.evaluate
    # No checkpoint is published before its limit is checked.
    stages = ("plan", "all", "convert") if options.requirement else ("plan", "all")
    if not options.samples or settings.stage not in stages:
        return False
    if obstacle and options.requirement:
        raise SmoothError(f"evaluate.{options.requirement} cannot be checked. {obstacle}")
    if obstacle:
        notes.append(f"There will be no evaluation. {obstacle}")
    return not obstacle
