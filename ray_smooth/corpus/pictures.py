"""Reads the pictures that a record names, and turns them into tokens with the model's processor."""

import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import urlsplit
from urllib.request import url2pathname, urlopen

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ray_smooth.corpus.fields import BadRecord

MOST_BYTES, MOST_PIXELS = 1 << 26, 1 << 26

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_URL = re.compile(r"(?!file:)\w[\w+.-]*://", re.IGNORECASE)
_SOURCES = ("bytes", "image_url", "url", "image", "path", "source")  # keys that lead to a picture


@dataclass(frozen=True)
class Pictures:
    """A sequence's pictures, and its head: all that it holds through the last of them."""

    files: Sequence[bytes]
    text: str  # of the head, with one placeholder for each picture
    prompt: np.ndarray  # the ids of that text
    length: int  # of the head, once the processor has expanded the placeholders
    token: int  # the id that stands for a piece of a picture

    def images(self) -> list[Image.Image]:
        return list(map(_decoded, self.files))

    def unexpanded(self, ids: np.ndarray) -> np.ndarray:
        """The sequence with one placeholder for each picture, as vLLM takes it."""
        return np.concatenate([self.prompt, ids[self.length :]])


def processed(processor: Any, text: str, files: Sequence[bytes]) -> dict[str, Any]:
    """The model's inputs for a head."""
    images = [list(map(_decoded, files))]
    return dict(
        processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
    )


def source_of(value: Any) -> Any:
    """The path, URL, bytes or image in a part of a message, or in a cell. None if it has none."""
    if not isinstance(value, dict):
        return value or None
    if isinstance(value.get("data"), str):  # as Anthropic's API takes it
        return f"data:;base64,{value['data']}"
    return next(filter(None, (source_of(value.get(key)) for key in _SOURCES)), None)


def read_picture(where: str, source: Any, folder: Path) -> bytes:
    """The bytes of a picture that is whole. A relative path starts from `folder`."""
    try:
        data = _read(where, source, folder)
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image.load()
    except Image.DecompressionBombError:
        raise _huge(where) from None
    except UnidentifiedImageError:
        raise _broken(where, f"it is none of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise _broken(where, str(error)[:200]) from None
    return data


def _read(where: str, source: Any, folder: Path) -> bytes:
    if isinstance(source, Image.Image):
        _in_colour(source).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str | os.PathLike):
        raise _broken(where, "give a path, a data URL or its bytes")
    if (name := str(source).strip()).lower().startswith("data:"):
        with urlopen(name) as decoded:
            return decoded.read()
    if _URL.match(name):
        raise BadRecord(
            f"{where} gives a picture by its web address, which is never fetched. Download it and "
            "give its path, or set data.pictures=false to leave all pictures out.",
            "with a picture's web address, which is never fetched",
        )
    name = url2pathname(urlsplit(name).path) if name.startswith("file:") else name
    # A Mac opens a file by either spelling of an accent, so data from one may have the other.
    paths = [folder / name, *(folder / normalize(form, name) for form in ("NFC", "NFD"))]
    path = next(filter(Path.is_file, paths), paths[0])
    if not path.is_file():
        raise BadRecord(
            f"{where} names the picture {str(path)!r}, which is no file.", "with a missing picture"
        )
    if path.stat().st_size > MOST_BYTES:
        raise _huge(where)
    return path.read_bytes()


def _decoded(data: bytes) -> Image.Image:
    return _in_colour(Image.open(io.BytesIO(data), formats=_FORMATS))


def _in_colour(image: Image.Image) -> Image.Image:
    """Upright, and on white where it is transparent, as a server shows it to the model."""
    image = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _broken(where: str, cause: str) -> BadRecord:
    return BadRecord(
        f"{where} has a picture that cannot be read: {cause}.", "with a broken picture"
    )


def _huge(where: str) -> BadRecord:
    return BadRecord(
        f"{where} has a picture of over {MOST_PIXELS:,} pixels or {MOST_BYTES:,} bytes. Shrink it.",
        "with a huge picture",
    )
