"""Whether and how a job's model writes its own text."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ray_smooth.corpus.chunks import Corpus, make_chunks
from ray_smooth.corpus.prompts import Prompt
from ray_smooth.engines.base import EngineSpec
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.tokenizer import load_tokenizer
from ray_smooth.plan.configs import language_config, picture_token
from ray_smooth.plan.sizes import kv_bytes, state_bytes
from ray_smooth.run.job import Job
from ray_smooth.utils.notes import note
from ray_smooth.utils.text import read_json

_MOST_AT_ONCE = {"cpu": 32, "cuda": 128}  # sequences
_CACHE_SHARE, _MOST_CACHE_BYTES = 0.1, 1 << 32  # of a device's memory
_EXPERT_TOKENS = 1024  # on average, so that even those that are seldom chosen get some


def writer(job: Job, prompts: Sequence[Prompt], device: str, memory: float) -> EngineSpec | None:
    """The engine that writes on these prompts. None if it would not hold the whole model."""
    whole = [np.zeros(len(one.ids) + one.room, np.int32) for one in prompts]
    text = Corpus(make_chunks({"source": whole}, [one.pictures for one in prompts]), "")
    name, stream = job.engine_kind(text, device, memory)
    return None if stream else for_writing(job, job.engine_for(name, text), device, memory)


def for_writing(job: Job, spec: EngineSpec, device: str, memory: float) -> EngineSpec:
    """The engine, with room for as many sequences at once as the device has to spare."""
    language = language_config(job.config)
    each = spec.longest * kv_bytes(language, spec.dtype, spec.ranks)
    each += state_bytes(language, spec.ranks)
    fitting = int(min(_CACHE_SHARE * memory, _MOST_CACHE_BYTES) // each)
    at_once = min(max(fitting, 1), _MOST_AT_ONCE[device])
    return replace(spec, head=True, writes=True, chunk_tokens=0, chunk_sequences=at_once)


def without_writing(job: Job) -> Job:
    """The job of a model that cannot write, with enough shipped text for its experts."""
    if job.texts.needs_answers:
        raise SmoothError(
            "data.generate=true needs the whole model in an engine, and this one is taken a layer "
            "at a time. Set engine.tensor_parallel_size so that vLLM holds it, or give the answers "
            "in the data."
        )
    note(
        "No engine holds the whole model, so it cannot write its own text, and gets shipped "
        "passages. Set data.path to text like your own, or engine.tensor_parallel_size so that "
        "vLLM holds it."
    )
    share = min(projection.share for projection in job.layout.projections)
    return job.with_texts(job.texts.without_writing(math.ceil(_EXPERT_TOKENS / share)))


def stop_tokens(job: Job) -> list[int]:
    """The ids that end an answer, by the configs and by the tokenizer."""
    path = job.source.folder / "generation_config.json"
    owners = [job.config, language_config(job.config)]
    with suppress(SmoothError):  # the model may have come with token ids alone
        owners.append(load_tokenizer(job.source))
    found = [getattr(owner, "eos_token_id", None) for owner in owners]
    found.append(picture_token(job.config))  # which would ask for a picture that is not there
    found.append(read_json(path).get("eos_token_id") if path.is_file() else None)
    return sorted({int(one) for some in found if some is not None for one in np.ravel(some)})
