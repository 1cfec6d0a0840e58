"""Puts a record's pictures into its messages, and takes out the media that cannot be shown."""

import re
from collections.abc import Sequence
from typing import Any

from ray_smooth.corpus.fields import BadRecord, Fields, plain_key
from ray_smooth.corpus.messages import PICTURE, PICTURES, Message
from ray_smooth.corpus.pictures import source_of

UNDECODED = object()  # stands in a row for a column of media that is not read

_KINDS = {"image": PICTURES, "images": PICTURES}  # by the key of a record
_KINDS |= {"audio": "audio", "audios": "audio", "video": "video", "videos": "video"}
_TAGS = {
    PICTURES: "<image>",
    "audio": "<audio>",
    "video": "<video>",
}  # by which trainers place them
_PICTURE_TAG = re.compile(r"\n?<image>\n?")


def kind_of(key: str) -> str | None:
    """The kind of media that a record's key holds, if any."""
    return _KINDS.get(plain_key(key))


def has_pictures(fields: Fields) -> bool:
    return bool(_beside(fields))


def leave_out(fields: Fields, messages: Sequence[Message], keeps_pictures: bool) -> list[str]:
    """Take the media and their tags out of the messages, and return their kinds."""
    found = [kind for message in messages for kind in message.media]
    for key, kind in _KINDS.items():
        if (media := fields.get(key)) is None or (keeps_pictures and kind == PICTURES):
            continue
        # Of a column that is not decoded, only a tag in the text shows that this row has any.
        if media and (media is not UNDECODED or any(_TAGS[kind] in m.text for m in messages)):
            found.append(kind)
            for part in (part for message in messages for part in message.parts):
                part[part["type"]] = part[part["type"]].replace(_TAGS[kind], "")
    for message in messages:
        if message.pictures and not keeps_pictures:
            found.append(PICTURES)
            message.parts = [part for part in message.parts if part["type"] != PICTURE["type"]]
            message.pictures = []
    return sorted(set(found))


def place_pictures(fields: Fields, messages: Sequence[Message]) -> None:
    """Give each picture that stands beside the messages a part in one of them.

    It takes the next part that has no picture of its own, or else the next tag. Without either,
    all go to the start of the user's first message.
    """
    beside = _beside(fields)
    if beside and not any(message.pictures for message in messages):
        for message in messages:
            message.parts = [one for part in message.parts for one in _split_at_tags(part)]
            message.pictures = [None] * message.parts.count(PICTURE)
        if not any(message.pictures for message in messages):
            first = next((one for one in messages if one.role == "user"), messages[0])
            first.parts[:0] = (dict(PICTURE) for _ in beside)
            first.pictures = [None] * len(beside)
    places = sum(source is None for message in messages for source in message.pictures)
    if places != len(beside):
        raise BadRecord(
            f'{fields.where} has {places} places for pictures, and {len(beside)} under "image" or '
            '"images".',
            "with a missing picture",
        )
    for message in messages:
        message.pictures = [beside.pop(0) if one is None else one for one in message.pictures]


def _beside(fields: Fields) -> list[Any]:
    found = []
    for key in ("image", "images"):
        value = fields.get(key)
        is_list = isinstance(value, list) or (isinstance(value, str) and value.startswith("["))
        found += fields.items(key) if is_list else [value]
    return list(filter(None, map(source_of, found)))


def _split_at_tags(part: dict[str, str]) -> list[dict[str, str]]:
    if part["type"] != "text":
        return [part]
    found = []
    for text in _PICTURE_TAG.split(part["text"]):
        found += [dict(PICTURE), *([{"type": "text", "text": text}] if text else [])]
    return found[1:]
