"""Checks the settings against the model and the data, before anything slow starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ray_smooth.checkpoint.fold import edits_by_tensor
from ray_smooth.checkpoint.shards import FLOATS
from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.clock import Clock
from ray_smooth.corpus.encode import Sight
from ray_smooth.corpus.load import Texts
from ray_smooth.engines.base import vllm_device
from ray_smooth.errors import SmoothError
from ray_smooth.export.kept import best_unsmoothed, keepable, with_kept
from ray_smooth.export.schemes import outer_patterns
from ray_smooth.export.selection import Selection, select
from ray_smooth.export.servable import check_exportable, loader_warnings
from ray_smooth.export.size import Unquantized
from ray_smooth.modeling.fit import check_fit
from ray_smooth.modeling.loading import load_config, own_class_name
from ray_smooth.modeling.tokenizer import load_processor, load_tokenizer, uses_tekken
from ray_smooth.plan import sizes
from ray_smooth.plan.configs import language_config, own_classes, picture_token
from ray_smooth.plan.families import find_architecture, is_built_in
from ray_smooth.plan.layout import Layout, lay_out
from ray_smooth.plan.outer import with_outer
from ray_smooth.plan.policy import Plan, make_plan
from ray_smooth.plan.ranks import check_ranks
from ray_smooth.plan.rotation import plan_rotation
from ray_smooth.plan.stacked import Shapes
from ray_smooth.run.fitting import within_size
from ray_smooth.run.imported import Imported, read_imported
from ray_smooth.run.job import Job, fetched_weights, with_calibrate
from ray_smooth.run.rivals import find_rival
from ray_smooth.settings.schema import Settings
from ray_smooth.utils.notes import note

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def prepare(
    settings: Settings,
    source: Source,
    records: Sequence[Any] | None = None,
    copies: Mapping[str, str] | None = None,
    clock: Clock | None = None,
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
    generates = all(str(name).endswith(_GENERATORS) for name in config.architectures or ())
    generates &= not (source.folder / "modules.json").exists()
    rotation = None
    if settings.rotate:
        rotation = plan_rotation(architecture, config, layout, headers.shapes, generates)
    untied = rotation.untied if rotation else {}
    both_ends = {new: headers.shapes[old] for new, old in untied.items()}
    if outer_patterns(layout, settings.quant) or settings.quant.max_size:
        layout = with_outer(layout, architecture, config, headers.shapes | both_ends)
    entries = headers.shards.unstack(layout.stacked).entries
    shapes = {name: entry.shape for name, entry in entries.items()}

    dtypes = {name: FLOATS[one.dtype] for name, one in entries.items() if one.dtype in FLOATS}
    dtypes |= {new: dtypes[old] for new, old in untied.items()}
    size = headers.shards.size() + headers.shards.size(untied.values())
    if settings.quant.max_size:
        model = Unquantized(shapes | both_ends, dtypes, size)
        quant = within_size(settings.quant, layout, model, config)
        settings = settings.model_copy(update={"quant": quant})
    selection = select(layout, settings.quant)
    chosen = _calibration_choices(settings, selection, config, generates)
    settings = with_calibrate(settings, **chosen)
    imported = read_imported(settings, layout)
    fixed = settings.search.mode == "fixed" or bool(settings.scales)  # by the user
    if not imported:
        check_ranks(layout.taps, settings.engine.tensor_parallel_size)
    elif not imported.has_rows:
        search = settings.search.model_copy(update={"mode": "fixed"})
        settings = settings.model_copy(update={"search": search})
        if selection.rounding == "auto":  # without rows, 8 bits have nothing to gain from a stage
            selection = replace(selection, rounding="gptq_4bit")
    as_stored = []
    if headers.is_decoded and not settings.rotate:
        readable = source.has_weights() or settings.stage != "plan"
        weights = cache(partial(fetched_weights, source, layout)) if readable else None
        as_stored = keepable(selection, entries, weights)
    planned = partial(_plan, settings, layout, imported)
    plan = planned(spared=set(), exports=True)
    observed = {tap.name for tap in plan.taps}
    obstacle = _why_no_export(settings, selection, layout, shapes | both_ends, observed, config)
    exports = bool(settings.export) and not obstacle
    no_export = obstacle if settings.export else None
    if not exports and not plan.applied and settings.stage != "round":
        planned(spared=set(), exports=False)  # raises, since there is nothing to do
    if not obstacle and (spared := best_unsmoothed(selection, as_stored)):
        plan = planned(spared=spared, exports=True)
    selection = with_kept(selection, as_stored, edits_by_tensor(p.site for p in plan.applied))
    if discovered:
        note(_discovery_note(settings, config), *unseen_weights(layout, shapes))
    if no_export:
        note(f"There will be no export. {no_export}")
    elif exports:
        note(*loader_warnings(selection, language))

    check_fit(config, layout.layers, shapes, head=generates)
    obstacle = selection.unobserved(observed) if generates else "The model predicts no tokens."
    evaluates = _evaluates(settings, obstacle)
    if settings.evaluate.served:
        _check_served(language)
    rivals = dict.fromkeys(settings.evaluate.compare if evaluates else ())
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
        clock,
        _sight(settings, source, config),
        _writes(settings, config, generates),
    )
    if imported and records is not None:
        note("The given records are not read, since there is no calibration.")
    writes = (settings.write_model or exports) and settings.stage in ("plan", "convert", "all")
    check_text = texts.for_check() if writes else None
    if own_classes(None, getattr(config, "auto_map", None)) and not own_class_name(config):
        note(
            f"The folds are checked against transformers' {config.model_type}, which has replaced "
            "the code that the model's auto_map names."
        )
    if language is not config and not any(one.pictures for one in texts.seen.used):
        note("Only text calibrates this multimodal model, so its scales may not suit image tokens.")
    if rotation and rotation.predicts:
        note(
            "The multi-token-prediction layers are rotated too, which cannot be exact for them. "
            "The model's own output stays the same, but fewer of their drafts may be accepted."
        )
    dtype: str = settings.engine.dtype
    if dtype == "auto":
        dtype = str(language.dtype or config.dtype or "float32").removeprefix("torch.")
    return Job(
        settings=settings,
        source=source,
        given=source,
        config=config,
        shapes=shapes | both_ends,
        dtypes=dtypes,
        size=size,
        stored_size=headers.shards.stored_size(),
        dtype=dtype,
        generates=generates,
        layout=layout,
        plan=plan,
        selection=selection,
        texts=texts,
        check_text=check_text,
        imported=imported,
        rivals=tuple(find_rival(name, settings, architecture, layout, shapes) for name in rivals),
        discovered=discovered.source_code if discovered else None,
        rotation=rotation,
        code=tuple(sorted(source.folder.glob("*.py"))) if own_class_name(config) else (),
        chosen=tuple(chosen),
        exports=exports,
        no_export=no_export,
        chooses_scales=not fixed and all(one.alpha is None for one in plan.applied),
    )


def _sight(settings: Settings, source: Source, config: Any) -> Sight | None:
    token = picture_token(config)
    if token is None or not settings.data.pictures or uses_tekken(source):
        return None
    return Sight(partial(load_processor, source.folder, source.trusted), token)


def _writes(settings: Settings, config: Any, generates: bool) -> bool:
    """Whether the model is to write any text that the run lacks."""
    can = generates and not config.is_encoder_decoder
    if settings.data.generate is True and not can:
        raise SmoothError("data.generate=true needs a decoder that predicts tokens.")
    # A model's own code often keeps a cache in a way that transformers has left behind.
    return settings.data.generate is True or (
        settings.data.generate == "auto" and can and not own_class_name(config)
    )


def _calibration_choices(
    settings: Settings, selection: Selection, config: Any, generates: bool
) -> dict[str, Any]:
    """Values for the keys of `calibrate` that are null, by what the rounding can use."""
    compensated = [p for p in selection.rounded if selection.compensates(p)]
    coarse = [selection.is_coarse(p) for p in compensated]
    is_causal = generates and not config.is_encoder_decoder
    if settings.calibrate.gradients and not is_causal:
        raise SmoothError("calibrate.gradients=true needs a decoder that predicts tokens.")
    # Unknown code may not have a backward pass.
    is_plain = is_built_in(config) and not own_class_name(config)
    wanted = {
        "rows": sizes.default_rows(language_config(config).hidden_size, coarse),
        "gradients": is_causal and is_plain and bool(compensated),
    }
    return {key: one for key, one in wanted.items() if getattr(settings.calibrate, key) is None}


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


def _plan(
    settings: Settings, layout: Layout, imported: Imported | None, spared: set[str], exports: bool
) -> Plan:
    return make_plan(
        layout,
        settings.smooth,
        groups=settings.calibrate.groups,
        kv_cache=settings.quant.kv_cache is not None,
        saved_taps=imported.taps if imported else None,
        given_scales=imported.scales if imported else (),
        exports=exports,
        spared=spared,
    )


def _why_no_export(
    settings: Settings,
    selection: Selection,
    layout: Layout,
    shapes: Shapes,
    observed: set[str],
    config: Any,
) -> str | None:
    """What stands in the way of an export. Raises it if the settings need one."""
    needed = settings.export is True or settings.needs_export or settings.stage == "round"
    try:
        check_exportable(selection, layout.taps, shapes, observed, config)
    except SmoothError as error:
        if needed:
            raise
        return str(error)
    return None


def _evaluates(settings: Settings, obstacle: str | None) -> bool:
    # No checkpoint is published before its limit is checked.
    has_limit = (
        settings.evaluate.max_kl or settings.evaluate.require_gain or settings.needs_evaluation
    )
    stages = ("plan", "all", "convert") if has_limit else ("plan", "all")
    if not settings.evaluate.samples or settings.stage not in stages:
        return False
    if obstacle and settings.needs_evaluation:
        raise SmoothError(f"{settings.needs_evaluation} cannot be checked. {obstacle}")
    if obstacle:
        note(f"There will be no evaluation. {obstacle}")
    return not obstacle
