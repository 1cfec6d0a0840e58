"""A checked job: its settings, its model and its text, and what follows from them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from ray_smooth.checkpoint.encodings import declared_encodings
from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import Corpus
from ray_smooth.corpus.load import Texts
from ray_smooth.engines.base import EngineSpec, choose_engine
from ray_smooth.export.raising import Ladder
from ray_smooth.export.schemes import site_schemes
from ray_smooth.export.selection import Selection
from ray_smooth.export.size import Unquantized, stored_bytes
from ray_smooth.gradients.text import BATCH_TOKENS
from ray_smooth.modeling.loading import model_class, own_class_name
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan import sizes
from ray_smooth.plan.configs import attention_kernel, language_config
from ray_smooth.plan.families import is_built_in
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.policy import Plan
from ray_smooth.plan.rotation import Rotation
from ray_smooth.plan.servers import suits_any_vllm
from ray_smooth.plan.site import Site
from ray_smooth.plan.stacked import Shapes
from ray_smooth.run.imported import Imported
from ray_smooth.run.rivals import Rival
from ray_smooth.settings.schema import Settings
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.records import digest, file_digest


@dataclass(frozen=True)
class Job:
    """The settings, checked against the model and the data, and all that follows from them."""

    settings: Settings
    source: Source
    given: Source  # the user's, even once `source` is a converted or a rotated one
    config: Any  # transformers'
    shapes: Shapes
    dtypes: Mapping[str, torch.dtype]
    size: int  # of the weights that are written, in bytes
    stored_size: int  # the same before a quantized source is decoded
    dtype: str  # to calibrate in
    generates: bool  # False for an embedding or reward model
    layout: Layout
    plan: Plan
    selection: Selection
    texts: Texts
    check_text: Corpus | None  # for the whole-model check; None if nothing is published
    imported: Imported | None
    rivals: tuple[Rival, ...]  # those of `evaluate.compare`
    discovered: str | None  # the text of an architecture file, if no family or file was there
    code: tuple[Path, ...]  # the Python files beside a model that has its own class
    chosen: tuple[str, ...]  # the keys of `calibrate` whose values are the job's own choice
    exports: bool
    no_export: str | None  # why `export=auto` makes none
    chooses_scales: bool  # False if the user has fixed any
    rotation: Rotation | None = None
    unrotated: Weights | None = None  # the user's model, once `source` is the rotated one

    @cached_property
    def weights(self) -> Weights:
        """The model's tensors. A hub model is downloaded at the first use."""
        return fetched_weights(self.source, self.layout)

    @property
    def original(self) -> Weights:
        """The model that every result is compared with."""
        return self.unrotated or self.weights

    @cached_property
    def ladder(self) -> Ladder:
        model = Unquantized(self.shapes, self.dtypes, self.size)
        return Ladder(self.selection, self.settings.quant, model)

    @cached_property
    def layered(self) -> LayeredModel:
        return LayeredModel.of(self.weights, self.layout.layers, self.base, self.generates)

    @cached_property
    def layered_unrotated(self) -> LayeredModel | None:
        shape = self.layout.layers, self.base, self.generates
        return LayeredModel.of(self.unrotated, *shape) if self.unrotated else None

    def pictures_advice(self, changed: str) -> str:
        """For a stored result that differs from this job's in these inputs."""
        is_shown = self.corpus and self.corpus.most_pictures and re.search(r"\bdata\b", changed)
        return " If it was made without pictures, data.pictures=false keeps it." if is_shown else ""

    def with_texts(self, texts: Texts) -> Self:
        return replace(self, texts=texts, check_text=self.check_text and texts.for_check())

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
        writes = self.settings.write_model or self.exports
        return writes and self.settings.stage in ("convert", "all")

    @cached_property
    def weights_digest(self) -> str:
        """Tells this model from one whose files have the same sizes and times."""
        code = [file_digest(path) for path in self.code if path.is_file()]
        return digest([self.weights.shards.content_digest(), *code])

    @property
    def base(self) -> str:
        """transformers' name for the base model."""
        return self.layout.base.removesuffix(".")

    def stage_memory(self, device: str, memory: float = math.inf) -> dict[str, int]:
        """What each kind of worker computes with on such a device, beside its `held_memory`."""
        plan, shapes, rows = self.plan, self.shapes, self.settings.calibrate.sampled_rows
        roomy = sizes.is_roomy(device, memory)
        return {
            "backward walker": self.backward_memory(roomy),
            "searcher": sizes.searcher_memory(plan, shapes, device),
            "rounder": sizes.rounder_memory(self.selection.rounded, shapes, rows, roomy),
            "converter": sizes.converter_memory(self.layout, shapes, roomy),
            "evaluator": self._evaluator_memory(roomy),
        }

    def backward_memory(self, roomy: bool = False) -> int:
        if not (self.corpus and self.settings.calibrate.gradients):
            return 0
        tokens = min(self.corpus.tokens, BATCH_TOKENS)
        if self.corpus.most_pictures:  # such a sequence is never cut
            tokens = max(tokens, self.corpus.longest)
        heads = getattr(language_config(self.config), "num_attention_heads", 0)
        scores = heads * min(tokens, self.settings.data.length) if self._is_eager else 0
        return sizes.backward_memory(self.layout, self.shapes, tokens, scores, roomy)

    @property
    def _is_eager(self) -> bool:
        """Whether attention holds its logits, as a fused kernel does not."""
        fused = model_class(self.config, self.generates)._supports_sdpa
        return not fused or attention_kernel(self.config) == "eager"

    @cached_property
    def evaluator_memory(self) -> int:
        """What a CPU worker takes for the evaluation and the whole-model check."""
        return self._evaluator_memory(roomy=False)

    def _evaluator_memory(self, roomy: bool) -> int:
        lengths = [
            [sum(one) for chunk in text.chunks for one in zip(*chunk.lengths.values(), strict=True)]
            if text
            else []
            for text in (self.held_out, self.check_text)
        ]
        if not any(lengths):
            return 0
        config, eager = language_config(self.config), self._is_eager
        models = 2 if self.rotation and self.check_text else 1
        memory = sizes.evaluator_memory(
            self.layout, self.shapes, config, lengths[0], sum(lengths[1]), eager, models, roomy
        )
        if self.held_out and (self.settings.evaluate.sensitivity or self.texts.for_target):
            longest = max(chunk.tokens for chunk in self.held_out.chunks)
            return 2 * memory + sizes.attribution_memory(self.layout, config, longest)
        return memory

    @property
    def depth(self) -> int:
        return len(self.layout.layers)

    @cached_property
    def worker_memory(self) -> int:
        """What a searcher, a rounder or a converter takes. So one pool can serve them all."""
        tensors = self.stage_memory("cpu") | {"evaluator": 0, "backward walker": 0}
        return sizes.LIBRARIES + 2 * self.held_memory + max(tensors.values())

    @cached_property
    def layer_bytes(self) -> int:
        """What the largest layer takes as it is stored."""
        layers = sizes.layer_elements(self.layout.layers, self.shapes).values()
        return self.stored_size * max(map(sum, layers)) // sum(map(math.prod, self.shapes.values()))

    @cached_property
    def held_memory(self) -> int:
        """The stored tensors of one task: a layer with its levels, or a few small layers."""
        rounded = lists_by_key((p.layer, p) for p in self.selection.rounded).values()
        levels = max((stored_bytes(self.selection, own, self.shapes) for own in rounded), default=0)
        return max(self.layer_bytes + levels, min(4 * self.layer_bytes, 1 << 29))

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

    @property
    def is_plain(self) -> bool:
        """Whether it is of a built-in family, and runs in transformers' own code."""
        return is_built_in(self.config) and not own_class_name(self.config)

    def engine(self, device: str | None = None, memory: float = math.inf) -> EngineSpec:
        """The engine to calibrate with, on devices of this kind and memory, once they are known."""
        assert self.corpus
        taps, (name, stream) = self.plan.taps, self.engine_kind(self.corpus, device, memory)
        return replace(
            self.engine_for(name, self.corpus),
            taps=taps,
            stream=stream,
            gate_up_rows={
                t.layer: self.layout.gate_up_rows[t.layer] for t in taps if t.expert is not None
            },
        )

    def engine_kind(
        self, text: Corpus, device: str | None, memory: float
    ) -> tuple[str, bool | None]:
        """Its name, and whether it takes a layer at a time. None leaves that to the engine."""
        stream = self.settings.engine.stream
        dtype = self.engine_for("", text).on(torch.device(device or "cuda")).dtype
        if stream is None and not sizes.fits_whole(self.shapes, dtype, memory):
            stream = True
        # vLLM would run its own class in place of the model's own code, and it has kernels for
        # a quantized source only on some hardware.
        preferred = not own_class_name(self.config) and not self.source.quantization()
        preferred &= suits_any_vllm(language_config(self.config)) and not self.layout.derives_vllm
        preferred &= not stream
        name = choose_engine(self.settings.engine, self.runs_on_vllm, preferred, device)
        return name, stream if name == "transformers" else None

    def engine_for(self, name: str, text: Corpus) -> EngineSpec:
        """An engine that can run this text through the source model, and observes nothing."""
        options, quantization = self.settings.engine, self.source.quantization()
        encodings = declared_encodings(quantization) if quantization else []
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
            # Only that class knows every naming of a multimodal checkpoint.
            head=self.generates and language_config(self.config) is not self.config,
            chunk_tokens=max(chunk.tokens for chunk in text.chunks),
            chunk_sequences=max(len(chunk.streams["source"]) for chunk in text.chunks),
            size=self.stored_size,
            pictures=text.most_pictures,
            has_nvfp4=any(one.format.steps.has_global_scale for one in encodings),
        )


def with_calibrate(settings: Settings, **values: Any) -> Settings:
    calibrate = settings.calibrate.model_copy(update=values)
    return settings.model_copy(update={"calibrate": calibrate})


def fetched_weights(source: Source, layout: Layout) -> Weights:
    source.fetch_weights()
    return Weights.open(source, layout.stacked)
