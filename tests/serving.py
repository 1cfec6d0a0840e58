"""Serves a checkpoint with real vLLM, in a process of its own."""

import json
import sys
import tempfile
from pathlib import Path

from tests import command

LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}


def serve(model, sequences, dtype="float32", prompt=None, any_cpu=False, logits=None):
    """Each sequence's log-probabilities, and the greedy answer to `prompt`.

    `logits` names a file for the whole predictions, without those of each last token.
    """
    with tempfile.NamedTemporaryFile("w+") as file:
        json.dump([str(model), sequences, dtype, prompt, any_cpu, logits and str(logits)], file)
        file.flush()
        command.succeed(file.name, command=[sys.executable, "-m", "tests.serving"], **LOCAL)
        return json.loads(Path(file.name).read_text())


def _plain_int8_experts():
    """vLLM's kernel needs AMX. This stands in for it, on the tensors that vLLM has loaded."""
    import torch
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt8
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w8a8_int8 as module,
    )

    def apply(self, layer, x, topk_weights, topk_ids, **_):
        first, second = (
            (getattr(layer, f"{n}_weight") * getattr(layer, f"{n}_weight_scale"))[topk_ids.long()]
            for n in ("w13", "w2")
        )
        gate, up = (first @ x.float()[:, None, :, None]).chunk(2, 2)
        outputs = (second @ (torch.nn.functional.silu(gate) * up))[..., 0]
        return (outputs * topk_weights[..., None]).sum(1).to(x.dtype)

    CPUExpertsInt8.is_supported_config = staticmethod(lambda *_: (True, None))
    CPUExpertsInt8.process_weights_after_loading = lambda *_: None
    module.CompressedTensorsW8A8Int8MoEMethod.apply = apply


def _save_logits(llm, prompts, path):
    import torch
    from vllm import SamplingParams

    seen = []

    def keep(_, args, output):
        if len(output) > 1:
            seen.append(output.to(torch.float32, copy=True))

    (hook,) = llm.apply_model(lambda model: model.logits_processor.register_forward_hook(keep))
    for prompt in prompts:
        llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
    hook.remove()
    torch.save(torch.cat(seen), path)


def _main(path):
    from vllm import LLM, SamplingParams
    from vllm.model_executor.kernels import linear

    model, sequences, dtype, prompt, any_cpu, logits = json.loads(path.read_text())
    linear._POSSIBLE_NVFP4_KERNELS[linear.PlatformEnum.CPU] = [linear.EmulationNvFp4LinearKernel]
    if any_cpu:
        _plain_int8_experts()
    llm = LLM(
        model,
        dtype=dtype,
        enforce_eager=True,
        max_model_len=max(map(len, sequences)) + 32,
        max_num_batched_tokens=1024,
        kv_cache_memory_bytes=2**28,
    )
    prompts = [{"prompt_token_ids": ids} for ids in sequences]
    scored = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    found = [[next(iter(s.values())).logprob for s in one.prompt_logprobs[1:]] for one in scored]
    if logits:
        _save_logits(llm, prompts, logits)
    greedy = SamplingParams(max_tokens=16, temperature=0)
    answer = prompt and llm.chat([{"role": "user", "content": prompt}], greedy)[0].outputs[0].text
    path.write_text(json.dumps([found, answer]))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
