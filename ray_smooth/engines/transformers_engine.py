"""The transformers engine: one process holds the model."""

from itertools import groupby

import numpy as np
import torch
from transformers import AutoModel

from ray_smooth.corpus.chunks import Chunk, runs
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.hooks import Modules, attach
from ray_smooth.errors import SmoothError
from ray_smooth.hf import attention_kernel, load_config, quiet
from ray_smooth.stats.recorder import Recorder

_STEP_TOKENS = {"cpu": 1024, "cuda": 16384}


class TransformersEngine:
    def __init__(self, spec: EngineSpec, device: torch.device) -> None:
        self.device, self._taps = device, spec.taps
        config = load_config(spec.model)
        with quiet():
            # The base model, since calibration has no use for lm_head.
            model, report = AutoModel.from_pretrained(
                spec.model,
                config=config,
                dtype=spec.dtype,
                attn_implementation=attention_kernel(config),
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise SmoothError(f"The checkpoint lacks {len(missing)} tensors, such as {missing[0]}.")
        self._model = model.to(device)
        self._modules = Modules(model, spec.taps[0].layer.stack, spec.base)

    @torch.inference_mode()
    def run(self, chunk: Chunk, recorder: Recorder) -> None:
        with attach(self._modules.get, self._taps, recorder.feed, recorder.feed_experts):
            for batch in self._batches(chunk):
                inputs = {}
                for stream, sequences in chunk.streams.items():
                    ids_BT = torch.from_numpy(np.stack([sequences[i] for i in batch])).long()
                    ids_BT, (count, length) = ids_BT.to(self.device), ids_BT.shape
                    positions_T = torch.arange(length, device=self.device).repeat(count)
                    recorder.step(stream, ids_BT.flatten(), positions_T, [length] * count)
                    inputs["decoder_input_ids" if stream == "target" else "input_ids"] = ids_BT
                self._model(**inputs, use_cache=False)

    def _batches(self, chunk: Chunk) -> list[list[int]]:
        """Only sequences of one length share a batch, so nothing is padded."""
        sizes = list(zip(*chunk.lengths.values(), strict=True))
        batches = []
        for size, equal in groupby(
            sorted(range(len(sizes)), key=sizes.__getitem__), sizes.__getitem__
        ):
            members = list(equal)
            steps = runs([sum(size)] * len(members), _STEP_TOKENS[self.device.type])
            batches += [members[step] for step in steps]
        return batches
