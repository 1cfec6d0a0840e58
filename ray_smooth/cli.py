"""The command line, as a Hydra application."""

import logging
import os
import re
import signal
import sys
import tempfile
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import ray_smooth
from ray_smooth import api, config
from ray_smooth.errors import SmoothError
from ray_smooth.validation import keys_of, unknown_key


@hydra.main(config_path=str(config.CONF), config_name="config", version_base="1.3")
def _app(composed: DictConfig) -> None:
    try:
        tree = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    except OmegaConfBaseException as error:
        sys.exit(f"Error: {_reword(error)}")
    run = HydraConfig.get()
    if run.mode == RunMode.MULTIRUN and tree["output_dir"]:
        tree["output_dir"] = f"{tree['output_dir']}/run-{run.job.num}"
    try:
        print(api.run(config.validate(tree)), flush=True)
    except SmoothError as error:
        sys.exit(f"Error: {error}")


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        print(f"ray-smooth {ray_smooth.__version__}")
        return
    log = logging.getLogger("ray_smooth")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then passes errors on to us
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["RAY_SMOOTH_SCRATCH"] = scratch  # for the file that Hydra writes in a sweep
            _app()
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"Error: {_reword(error)}")
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last saved stage.", file=sys.stderr)
        sys.exit(130)


def _reword(error: Exception) -> str:
    """Hydra answers a misspelt key with advice to add it."""
    if found := re.match(r"Could not override '([^']+)'", str(error)):
        if found[1] not in keys_of(config.Settings):
            return unknown_key(found[1], config.Settings)
    elif isinstance(error, MissingConfigException):
        group, _, option = str(error.missing_cfg_file).partition("/")
        if group in config.GROUPS:
            return str(config.unknown_option(group, option))
    cause = str(error).strip().partition("\n")[0]
    return f"{cause}\nWrite settings as key=value, and quote values that hold spaces or brackets."
