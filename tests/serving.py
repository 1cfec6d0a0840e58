"""Serves a checkpoint with real vLLM, in a process of its own."""

import json
import sys
import tempfile
from pathlib import Path

from tests import command

_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}


def serve(model, sequences, dtype="float32", prompt=None, any_cpu=False):
    """Each sequence's log-probabilities, and the greedy answer to `prompt`."""
    with tempfile.NamedTemporaryFile("w+") as file:
        json.dump([str(model), sequences, dtype, prompt, any_cpu], file)
        file.flush()
        command.succeed(file.name, command=[sys.executable, "-m", "tests.serving"], **_LOCAL)
        return json.loads(Path(file.name).read_text())


def _main(path):
    from vllm import LLM, SamplingParams

    model, sequences, dtype, prompt, any_cpu = json.loads(path.read_text())
    if any_cpu:  # vLLM keeps its int8 experts for CPUs with AMX, though they run on VNNI too
        from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt8

        CPUExpertsInt8._supports_current_device = staticmethod(lambda: True)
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
    greedy = SamplingParams(max_tokens=16, temperature=0)
    answer = prompt and llm.chat([{"role": "user", "content": prompt}], greedy)[0].outputs[0].text
    path.write_text(json.dumps([found, answer]))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
