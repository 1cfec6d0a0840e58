"""Tells URLs from paths, and keeps credentials out of the settings, which are logged and stored."""

import re
from collections.abc import Mapping
from typing import Any

from ray_smooth.errors import SmoothError

_URL = re.compile(r"(?!hf://)[a-z][a-z0-9+.-]+://")
_WITH_CREDENTIALS = re.compile(r"\w+://([^/]*:[^@]*@|.*\?.*=)")


def is_url(value: str | None) -> bool:
    return bool(value and _URL.match(value))


def is_hub(value: str | None) -> bool:
    return bool(value and value.startswith("hf://"))


def refuse_credentials(tree: Mapping[str, Any], prefix: str = "") -> None:
    """Raise if a setting is a URL that may hold a secret. The message does not repeat it."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and key != "vllm_args":
            refuse_credentials(value, f"{prefix}{key}.")
        elif isinstance(value, str) and _WITH_CREDENTIALS.match(value):
            raise SmoothError(
                f"{prefix}{key} is a URL with a password or a query, which would reach logs and "
                "records. Give credentials, the region and the endpoint in the environment, as in "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            )
