"""Chats as the API logs them and as trainers write them, and what a template leaves out."""

import functools
import json
import re
from importlib.resources import files

import numpy as np
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from ray_smooth import SmoothError
from tests import stages, tiny
from tests.chats import (
    ANSWER,
    ARGUMENTS,
    ASKS,
    CALLS,
    FUNCTION,
    GETS,
    PLAIN,
    QUESTION,
    RESULT,
    SAYS,
    SCHEMA,
    TEMPLATES,
    THOUGHT,
    TOOLS,
    WITH_CALL,
    Reader,
    model_folder,
    text,
    turn,
)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    @functools.cache
    def build(template="glm", model_type="llama"):
        return Reader(model_folder(tmp_path_factory.mktemp("model"), template, model_type))

    return build


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def with_turns(call, result, **beside):
    return {"messages": [ASKS, call, result, SAYS], **(beside or {"tools": TOOLS})}


CALLED = {"name": "ferry_times", "arguments": ARGUMENTS}
AS_JSON = {"name": "ferry_times", "arguments": json.dumps(ARGUMENTS)}
SPELLINGS_OF_A_CALL = {
    "arguments as an object": with_turns(
        {**CALLS, "tool_calls": [{"id": "call00001", "type": "function", "function": CALLED}]}, GETS
    ),
    "a bare call without an id": with_turns(
        {"role": "assistant", "tool_calls": [CALLED]}, turn("tool", RESULT)
    ),
    "calls and tools in JSON": with_turns(
        {**CALLS, "tool_calls": json.dumps(CALLS["tool_calls"])}, GETS, tools=[json.dumps(TOOLS[0])]
    ),
    "the API's older functions": with_turns(
        turn("assistant", None, function_call=AS_JSON),
        turn("function", RESULT, name="ferry_times"),
        functions=[FUNCTION],
    ),
    "the Responses API": {
        "input": [
            {"type": "message", **turn("user", [{"type": "input_text", "text": QUESTION}])},
            {"type": "function_call", "id": "fc_1", "call_id": "call00001", **AS_JSON},
            {"type": "function_call_output", "call_id": "call00001", "output": RESULT},
        ],
        "output": [turn("assistant", [{"type": "output_text", "text": ANSWER}])],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "text"}},
    },
    "a batch": {"custom_id": "a-1", "url": "/v1/chat/completions", "body": WITH_CALL},
    "a log": {
        "request": {"model": "m", "messages": [ASKS, CALLS, GETS], "tools": TOOLS},
        "response": {"choices": [{"index": 0, "message": {**SAYS, "refusal": None}}]},
    },
    "ms-swift": with_turns(
        turn("tool_call", json.dumps(CALLED)),
        turn("tool_response", RESULT),
        tools=json.dumps(TOOLS),
    ),
    "LLaMA-Factory": {
        "conversations": sharegpt(
            ("human", QUESTION),
            ("function_call", json.dumps([CALLED])),
            ("observation", RESULT),
            ("gpt", ANSWER),
        ),
        "tools": json.dumps([FUNCTION]),
    },
    "Anthropic's API": with_turns(
        turn(
            "assistant",
            [{"type": "tool_use", "id": "call00001", "name": "ferry_times", "input": ARGUMENTS}],
        ),
        turn("user", [{"type": "tool_result", "tool_use_id": "call00001", "content": RESULT}]),
        tools=[
            {"name": "ferry_times", "description": "When ferries leave", "input_schema": SCHEMA}
        ],
    ),
    "AngelSlim": with_turns(CALLS, GETS, apply_chat_template_kwargs={"tools": TOOLS}),
}


@pytest.mark.parametrize("name", SPELLINGS_OF_A_CALL)
@pytest.mark.parametrize("template", ["glm", "qwen3", "gpt_oss", "mistral", "tekken"])
def test_each_spelling_of_a_tool_call_gives_the_same_tokens(template, name, reader):
    read, record = reader(template), SPELLINGS_OF_A_CALL[name]
    assert (read.text(record), read.notes(record)) == (read.text(WITH_CALL), "")


def test_text_beside_a_tool_result_follows_it_as_the_users_turn(reader):
    result = {"type": "tool_result", "tool_use_id": "call00001", "content": text(RESULT)}
    theirs = [ASKS, CALLS, turn("user", [result, *text("And back?")])]
    ours = [ASKS, CALLS, GETS, turn("user", "And back?")]
    assert reader().text({"messages": theirs}) == reader().text({"messages": ours})


@pytest.mark.parametrize("asks", ["question", "prompt", "input", "instruction"])
@pytest.mark.parametrize(
    ("answer", "said"), [("At noon", "At noon"), (42, "42"), (0, "0"), (0.5, "0.5")]
)
def test_an_answer_beside_any_prompt_is_the_assistants_turn(asks, answer, said, reader):
    record, expected = {asks: QUESTION, "answer": answer}, [ASKS, turn("assistant", said)]
    assert reader().text(record) == reader().text({"messages": expected})
    assert reader().notes(record) == ""


def test_a_tool_call_is_written_out_whole(reader):
    assert reader().text(WITH_CALL) == (
        f"<s>effort: low\n{json.dumps(FUNCTION)}<|user|>{QUESTION}<|assistant|><think></think>"
        f"<call>ferry_times<key>port<value>Østby<key>day<value>null<|observation|>{RESULT}"
        f"<|assistant|><think></think>{ANSWER}"
    )


def test_text_and_calls_that_ms_swift_lists_apart_are_one_turn(reader):
    calls = [turn("tool_call", json.dumps(CALLED))] * 2
    apart = [ASKS, turn("assistant", "Looking."), *calls, *[turn("tool_response", RESULT)] * 2]
    found = reader("mistral").text({"messages": apart})
    assert (found.count("</s>"), found.count("[TOOL_CALLS]")) == (1, 2)
    assert found.index("[TOOL_RESULTS]call00001") < found.index("[TOOL_RESULTS]call00002")


def test_a_call_written_as_text_stays_so_where_it_is_no_json_or_the_template_has_no_calls(reader):
    for template, value in (("parts", json.dumps(CALLED)), ("glm", "ferry_times(port)")):
        record = {"conversations": sharegpt(("human", QUESTION), ("function_call", value))}
        same = {"messages": [ASKS, turn("assistant", value)]}
        assert reader(template).ids(record) == reader(template).ids(same)


THINKS = {"messages": [ASKS, {**SAYS, "reasoning_content": THOUGHT}]}
SPELLINGS_OF_EFFORT = [
    {**THINKS, "reasoning_effort": "high"},
    {**THINKS, "apply_chat_template_kwargs": {"reasoning_effort": "high"}},
    {**THINKS, "chat_template_kwargs": '{"reasoning_effort": "high"}'},
    {**THINKS, "extra_body": {"chat_template_kwargs": {"reasoning_effort": "high"}}},
    {"messages": [ASKS, {**SAYS, "reasoning": THOUGHT}], "Reasoning Effort": "high"},
    {"messages": [ASKS, {**SAYS, "thinking": THOUGHT}], "reasoning_effort": "high"},
    {
        "input": QUESTION,
        "reasoning": {"effort": "high"},
        "output": [{"type": "reasoning", "summary": text(THOUGHT)}, SAYS],
    },
]


@pytest.mark.parametrize("record", SPELLINGS_OF_EFFORT)
def test_reasoning_and_a_templates_variables_reach_it(record, reader):
    expected = f"<s>effort: high<|user|>{QUESTION}<|assistant|><think>{THOUGHT}</think>{ANSWER}"
    assert (reader().text(record), reader().notes(record)) == (expected, "")


def test_gpt_oss_gets_reasoning_under_the_name_that_its_template_reads(reader):
    template = "{% for m in messages %}{{ m.thinking }}{{ m.content }}{% endfor %}"
    assert reader(template, "gpt_oss").text(THINKS) == QUESTION + THOUGHT + ANSWER
    assert "leaves out reasoning" in reader(template).notes(THINKS)


def valued(role, value):
    return turn(role, [{"type": "text", "value": value}])


SPELLINGS_OF_AN_ANSWER = {
    "parts with a value": {"messages": [valued("user", QUESTION), valued("assistant", ANSWER)]},
    "strings as parts": {"messages": [turn("user", [QUESTION]), turn("assistant", [ANSWER])]},
    "a refusal": {"messages": [ASKS, turn("assistant", None, refusal=ANSWER)]},
    "a chosen turn": {
        "conversations": sharegpt(("human", QUESTION)),
        "chosen": sharegpt(("gpt", ANSWER))[0],
    },
    "a chosen text": {"instruction": QUESTION, "input": "", "chosen": ANSWER},
    "a chosen chat": {"prompt": QUESTION, "chosen": [ASKS, SAYS]},
    "only a chosen chat": {"chosen": [ASKS, SAYS]},
    "a preferred output": {"input": {"messages": [ASKS]}, "preferred_output": [SAYS]},
    "a response beside messages": {"messages": [ASKS], "response": ANSWER},
    "a logged completion": {"prompt": QUESTION, "choices": [{"index": 0, "text": ANSWER}] * 2},
    "arrays from pandas": {"messages": np.array([ASKS, SAYS]), "system": float("nan")},
    "a query": {"query": QUESTION, "response": ANSWER},
    "a question": {"question": QUESTION, "answer": ANSWER},
    "pairs": {"conversation": [{"human": QUESTION, "assistant": ANSWER}]},
}


@pytest.mark.parametrize("name", SPELLINGS_OF_AN_ANSWER)
def test_each_spelling_of_an_answer_is_read(name, reader):
    record = SPELLINGS_OF_AN_ANSWER[name]
    assert (reader().ids(record), reader().notes(record)) == (reader().ids(PLAIN), "")


def test_a_chosen_chat_stands_for_its_prompt_too(reader):
    whole = [turn("system", "Be brief."), ASKS, SAYS]
    assert reader().ids({"prompt": QUESTION, "chosen": whole}) == reader().ids({"messages": whole})


@pytest.mark.parametrize(
    "beside",
    [
        {"choices": ["red", "blue"]},
        {"chosen": 1},
        {"documents": ["a"], "functions": "search", "instructions": ["b"]},
    ],
)
def test_a_key_that_holds_something_else_than_its_name_suggests_is_passed_over(beside, reader):
    expected = reader().ids({"messages": [ASKS]})
    for record in ({"prompt": QUESTION}, {"messages": [{**ASKS, "thinking": True}], "output": 1}):
        assert reader().ids(record | beside) == expected


@pytest.mark.parametrize(
    ("beside", "key"),
    [
        ({"rejected": {"from": "gpt", "value": "No idea at all."}}, "rejected"),
        ({"Notes": "渡し船"}, "Notes"),
        ({"answer": "12"}, "answer"),
        ({"output": "Another answer."}, "output"),
    ],
)
def test_text_that_goes_unread_gets_a_note(beside, key, reader):
    labels = {"id": "a-17", "at": "2026-01-02 03:04", "title": QUESTION, "scores": [1.5]}
    notes = reader().notes(PLAIN | labels, PLAIN | labels | beside)
    assert f"The text under {key!r} is not read: in 1 of 2 sampled records" in notes
    assert (notes.count("is not read"), notes.count("first at data[1]")) == (1, 1)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [turn("user", [{"type": "image", "image": "a.png"}, *text(QUESTION)]), SAYS]},
        {"messages": [turn("user", [*text(QUESTION), {"image_url": {"url": "a.png"}}]), SAYS]},
        {"messages": [turn("user", [{"type": "input_audio"}, *text(QUESTION)]), SAYS]},
        {"messages": [turn("user", f"<image>{QUESTION}"), SAYS], "images": ["a.png"]},
    ],
)
def test_a_chat_with_an_image_gives_its_text_and_a_note(record, reader):
    assert reader("parts").ids(record) == reader("parts").ids(PLAIN)
    assert re.search(r"left out \((pictures|audio)\): in 1 of 1", reader("parts").notes(record))


def test_a_template_that_loops_over_parts_gets_the_text(reader):
    assert reader("parts").text(PLAIN) == f"User: {QUESTION}<end>\nAssistant: {ANSWER}<end>\n"
    assert reader("parts").notes(PLAIN) == ""


@pytest.mark.parametrize(
    ("template", "record", "note"),
    [
        ("parts", WITH_CALL, "leaves out the tools"),
        ("parts", WITH_CALL, "leaves out tool calls"),
        ("parts", WITH_CALL, "leaves out messages of the role 'tool'"),
        ("parts", THINKS, "leaves out reasoning"),
        ("qwen3", {"messages": [*THINKS["messages"], ASKS]}, "leaves out reasoning"),
        # Its text is elsewhere in the chat, so a search for it would find it.
        ("glm", {"messages": [ASKS, turn("critic", QUESTION)]}, "of the role 'critic'"),
        ("glm", {"messages": [{**ASKS, "hint": "Ask the harbour master."}]}, "the 'hint' of"),
        ("mistral", {**PLAIN, "reasoning_effort": "high"}, "does not read 'reasoning_effort'"),
        ("tekken", THINKS, "leaves out reasoning"),
        (
            "glm",
            {"input": [ASKS, {"type": "web_search_call"}]} | {"model": "m"},
            "'web_search_call'",
        ),
        ("glm", {"messages": [ASKS, turn("assistant", [{"type": "citation"}])]}, "'citation'"),
        ("tekken", {**PLAIN, "enable_thinking": True}, "does not read 'enable_thinking'"),
    ],
)
def test_what_a_template_leaves_out_gets_a_note(template, record, note, reader):
    assert note in reader(template).notes(record)


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        ("{{ 'Hello' }}", PLAIN, r"leaves out all the text of data\[0\]"),
        ("glm", {**PLAIN, "chat_template_kwargs": {"chat_template": "a"}}, "may not set"),
        ("glm", {**SPELLINGS_OF_EFFORT[1], "reasoning_effort": "low"}, "two values"),
        ("glm", {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 'without a "name"'),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused(template, record, message, reader):
    with pytest.raises(SmoothError, match=message):
        reader(template).ids(record)


def test_a_template_is_found_in_the_processors_file_and_comes_first(tmp_path):
    folder = model_folder(tmp_path)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES["parts"]}))
    assert Reader(folder).text(PLAIN).startswith("User: When")
    model_folder(folder, "glm")
    assert Reader(folder).text(PLAIN).startswith("<s>effort")  # no processor is there to read it
    (folder / "preprocessor_config.json").write_text("{}")
    assert Reader(folder).text(PLAIN).startswith("User: When")
    assert Reader(folder).text(WITH_CALL).startswith("<s>effort")


def test_a_mistral_folder_gives_mistrals_own_tokens_for_a_chat_and_for_its_text(reader):
    read = reader("tekken")
    own = MistralTokenizer.from_file(str(files("mistral_common") / "data/tekken_240911.json"))
    request = ChatCompletionRequest.from_openai([ASKS, SAYS, ASKS])
    expected = own.encode_chat_completion(request).tokens
    assert read.ids({"messages": [ASKS, SAYS, ASKS]}) == expected
    assert read.ids(f"<s>[INST]{QUESTION}[/INST]{ANSWER}</s>[INST]{QUESTION}[/INST]") == expected
    assert read.ids(PLAIN) == expected[: expected.index(read.tokenizer.eos_token_id) + 1]


def test_a_template_beside_tekken_is_used_unless_mistrals_own_format_is_there(tmp_path):
    model_folder(tmp_path, "glm")
    model_folder(tmp_path, "tekken")
    assert Reader(tmp_path).text(PLAIN).startswith("<s>effort")
    (tmp_path / "consolidated.safetensors").touch()
    assert Reader(tmp_path).text(PLAIN).startswith("<s>[INST]")


def test_the_summary_of_a_mistral_model_gives_the_flag_that_serving_needs(tmp_path, checkpoint):
    source = model_folder(tmp_path / "m", "tekken")
    tiny.build("llama", vocab_size=131072, num_hidden_layers=1).save_pretrained(source)
    (tmp_path / "a.jsonl").write_text(json.dumps(WITH_CALL))
    result = stages.run(
        source, tmp_path / "a", stage="convert", **{"data.path": tmp_path / "a.jsonl"}
    )
    assert "--tokenizer-mode mistral" in str(result)
    assert (result.model / "tekken.json").is_file()
    assert "--tokenizer-mode" not in str(stages.run(checkpoint(), tmp_path / "b", stage="convert"))
