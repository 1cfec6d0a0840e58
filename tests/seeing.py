"""Tiny models that take pictures, with their processors, and chats that show them some."""

import base64
import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny
from tests.chats import text, turn

_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
_QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_IDS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


def save(name, folder):
    """idefics3, or one of Qwen's, which need torchvision."""
    family, tokenizer = tiny.FAMILIES[name], tiny.tokenizer()
    config = copy.deepcopy(family.config)
    if name == "idefics3":
        words = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
        tokenizer.add_tokens(words, special_tokens=True)
        config["vision_config"]["image_size"] = 56
        config |= {"image_token_id": 259, "scale_factor": 2}
        sizes = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
        processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, image_seq_len=4
        )
        placeholder = "<image>"
    else:
        tokenizer.add_tokens(_QWEN, special_tokens=True)
        config |= dict(zip(_QWEN_IDS, range(259, 263), strict=True))
        kind, patch = ("Qwen3VL", 16) if name == "qwen3_vl" else ("Qwen2VL", 14)
        if name == "qwen3_vl":  # whose tower also adds to the first layer's output
            config["vision_config"]["deepstack_visual_indexes"] = [0]
            config["text_config"]["rope_parameters"]["mrope_interleaved"] = True  # for vLLM
        sizes = {"size": {"shortest_edge": 56**2, "longest_edge": 128**2}, "patch_size": patch}
        images = transformers.Qwen2VLImageProcessor(**sizes)
        videos = getattr(transformers, f"{kind}VideoProcessor")(**sizes)
        processor = getattr(transformers, f"{kind}Processor")(images, tokenizer, videos)
        placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    config = transformers.AutoConfig.for_model(family.model_type, **config)
    torch.manual_seed(0)
    tiny.plant_outliers(tiny.auto_class(config).from_config(config).eval()).save_pretrained(folder)
    processor.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder)
    processor.save_pretrained(folder)
    return folder


def picture(seed=0):
    blocks = np.random.default_rng(seed).integers(0, 256, (5 + seed % 3, 8, 3), np.uint8)
    return Image.fromarray(blocks.repeat(12, 0).repeat(12, 1))


def png(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def chat(*parts, answer="It has many squares."):
    return {"messages": [turn("user", [*parts, *text("What is it?")]), turn("assistant", answer)]}


def shows(url):
    return {"type": "image_url", "image_url": {"url": url}}


def chats(count):
    """Most have a picture, some have two, and some none."""
    return [
        chat(
            *(shows(data_url(picture(2 * n + more))) for more in range((1, 2, 1, 0)[n % 4])),
            answer=" ".join(map(str, np.random.default_rng(n).integers(0, 10**6, 8))),
        )
        for n in range(count)
    ]
