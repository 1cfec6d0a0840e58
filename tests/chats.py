"""Chats as OpenAI's API takes them, and models with templates to render them."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

from ray_smooth.checkpoint.source import find_source
from ray_smooth.corpus.load import Texts
from ray_smooth.modeling.loading import load_config
from ray_smooth.modeling.tokenizer import load_tokenizer
from ray_smooth.settings.schema import compose
from tests import tiny
from tests.stages import with_notes

TEMPLATES = {p.stem: p.read_text() for p in Path(__file__).with_name("templates").glob("*.jinja")}

SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "default": None}}}
FUNCTION = {"name": "ferry_times", "description": "When ferries leave", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"port": "Østby", "day": None}
QUESTION, RESULT, ANSWER = "When is the next ferry?", 'At "noon"', "It leaves at noon."
THOUGHT = "The timetable will say."


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(identifier="call00001", arguments=ARGUMENTS):
    function = {"name": "ferry_times", "arguments": json.dumps(arguments)}
    return {"id": identifier, "type": "function", "function": function}


def text(*parts):
    return [{"type": "text", "text": part} for part in parts]


ASKS, SAYS = turn("user", QUESTION), turn("assistant", ANSWER)
CALLS = turn("assistant", None, tool_calls=[call()])
GETS = turn("tool", RESULT, tool_call_id="call00001")
PLAIN = {"messages": [ASKS, SAYS]}
WITH_CALL = {"messages": [ASKS, CALLS, GETS, SAYS], "tools": TOOLS}


def model_folder(folder, template=None, model_type="llama"):
    """A config and a tokenizer, which is all that reading data needs. "tekken" is Mistral's."""
    config = tiny.build(model_type).config
    config.max_position_embeddings, config.architectures = 4096, ["LlamaForCausalLM"]
    if template == "tekken":
        config.vocab_size = 131072
        config.save_pretrained(folder)
        shutil.copyfile(files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")
        return folder
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES.get(template, template)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Reader:
    """Reads records as a job on this model would."""

    def __init__(self, folder):
        self.tokenizer, self.config = load_tokenizer(find_source(str(folder))), load_config(folder)

    def texts(self, records, evaluates=False, **settings):
        options = compose({"data.length": 2048, **settings})
        arguments = options, lambda: self.tokenizer, self.config, True, evaluates, records
        return with_notes(Texts, *arguments)

    def ids(self, record):
        return sequences(self.texts([record]).calibration)[0]

    def text(self, record):
        return self.tokenizer.decode(self.ids(record))

    def notes(self, *records):
        return "\n".join(self.texts(list(records)).notes)


def sequences(corpus):
    return [ids.tolist() for chunk in corpus.chunks for ids in chunk.streams["source"]]
