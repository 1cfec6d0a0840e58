"""Our tokens for a chat, against those that vLLM's server gives the model for that request."""

import asyncio
import copy
import functools
import json

import pytest

from tests.chats import (
    ANSWER,
    ASKS,
    CALLS,
    FUNCTION,
    GETS,
    PLAIN,
    SAYS,
    TEMPLATES,
    THOUGHT,
    TOOLS,
    WITH_CALL,
    Reader,
    call,
    model_folder,
    text,
    turn,
)

pytestmark = pytest.mark.slow

TWO_CALLS = [call("first0001", {"port": "A"}), call("second002", {})]
REQUESTS = {
    "a question": {"messages": [turn("system", "Be brief."), ASKS]},
    "an answer": PLAIN,
    "a call": WITH_CALL,
    "a result last": {"messages": [ASKS, CALLS, GETS], "tools": TOOLS},
    "two calls": {
        "messages": [
            ASKS,
            turn("assistant", "", tool_calls=TWO_CALLS),
            turn("tool", text("one", "two"), tool_call_id="first0001"),
            turn("tool", "three", tool_call_id="second002"),
        ],
        "tools": [{"function": dict(reversed(FUNCTION.items())), "type": "function"}],
    },
    "parts": {"messages": [turn("user", text("Two lines.", "One question?")), SAYS, ASKS]},
}
FOR_TEMPLATES = {
    "a bare tool": {**PLAIN, "tools": [{"type": "function", "function": {"name": "wait"}}]},
    "reasoning": {"messages": [ASKS, turn("assistant", ANSWER, reasoning=THOUGHT)]},
    "earlier reasoning": {"messages": [ASKS, {**SAYS, "reasoning_content": THOUGHT}, ASKS]},
    "reasoning and a call": {
        "messages": [ASKS, {**CALLS, "reasoning_content": THOUGHT}, GETS],
        "tools": TOOLS,
        "reasoning_effort": "high",
    },
    "no effort": {"messages": [ASKS], "reasoning_effort": "none"},
    "variables": {
        "messages": [ASKS],
        "chat_template_kwargs": {"enable_thinking": False, "is_ai_search": True},
    },
    "a developer": {"messages": [turn("developer", "Be brief."), ASKS]},
    "a late developer": {"messages": [turn("system", "Hi."), ASKS, turn("developer", "Be brief.")]},
    "broken arguments": {
        "messages": [
            ASKS,
            {**CALLS, "tool_calls": [call() | {"function": {"name": "a", "arguments": '{"po'}}]},
            GETS,
        ],
        "tools": TOOLS,
    },
}
LONG_ID = "call_0123456789abcdef"
FOR_TEKKEN = {
    "a long id": {
        "messages": [
            ASKS,
            {**CALLS, "tool_calls": [call(LONG_ID)]},
            GETS | {"tool_call_id": LONG_ID},
        ],
        "tools": TOOLS,
    },
    "a special token as text": {"messages": [turn("user", "What is [INST]?")]},
}


def server(folder, written_order=False, **options):
    """A function from a request to its tokens: all of vLLM's chat path, without an engine.

    The server's validation sorts the keys of a tool call, which `LLM.chat` leaves as they are
    written. With `written_order` they stay so, for a template that prints a call whole.
    """
    from vllm.config import ModelConfig, VllmConfig
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.renderers.online_renderer import OnlineRenderer
    from vllm.renderers.registry import renderer_from_config

    model = ModelConfig(str(folder), dtype="float32", model_impl="vllm", **options)
    renderer = OnlineRenderer(
        model,
        renderer_from_config(VllmConfig(model_config=model)),
        request_logger=None,
        chat_template=None,
        chat_template_content_format="auto",
    )

    def tokens(body):
        answered = body["messages"][-1]["role"] == "assistant"
        request = copy.deepcopy(body) | {"add_generation_prompt": not answered}
        request = ChatCompletionRequest(**request, tool_choice="none")
        for message, given in zip(request.messages, body["messages"], strict=True):
            if written_order and "tool_calls" in given:
                message["tool_calls"] = copy.deepcopy(given["tool_calls"])
        return asyncio.run(renderer.render_chat(request))[1][0]["prompt_token_ids"]

    return tokens


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    @functools.cache
    def build(template):
        folder = model_folder(tmp_path_factory.mktemp(template), template)
        mode = "mistral" if template == "tekken" else "auto"
        return Reader(folder), server(folder, template == "mistral", tokenizer_mode=mode)

    return build


CASES = [(template, name) for template in sorted(TEMPLATES) for name in REQUESTS | FOR_TEMPLATES]
CASES.remove(("parts", "a late developer"))  # vLLM loses the system prompt there


@pytest.mark.parametrize(("template", "name"), CASES)
def test_a_chat_has_the_tokens_that_vllm_gives_it(template, name, both):
    reader, served = both(template)
    request = (REQUESTS | FOR_TEMPLATES)[name]
    assert reader.text(request) == reader.tokenizer.decode(served(request))
    assert reader.ids(request) == served(request)


@pytest.mark.parametrize("name", REQUESTS | FOR_TEKKEN)
def test_a_chat_has_the_tokens_that_vllm_gets_from_mistral_common(name, both):
    reader, served = both("tekken")
    request = (REQUESTS | FOR_TEKKEN)[name]
    if request["messages"][-1]["role"] == "assistant":  # which vLLM takes only as history
        request = request | {"messages": [*request["messages"], ASKS]}
    assert reader.ids(json.loads(json.dumps(request))) == served(request)
