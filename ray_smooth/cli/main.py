"""The command line, as a Hydra application."""

import logging
import os
import re
import sys
import tempfile
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ray_smooth import api
from ray_smooth.cli.arguments import as_typed, config_flags
from ray_smooth.cli.signals import insistent_signals
from ray_smooth.errors import SmoothError
from ray_smooth.settings import schema
from ray_smooth.settings.validation import keys_of, unknown_key
from ray_smooth.utils.patching import replaced
from ray_smooth.utils.process import collect_garbage_rarely
from ray_smooth.utils.version import VERSION


def _composed() -> tuple[list[tuple[list[str], dict[str, Any]]], bool]:
    """Each run's overrides and settings, and whether they are a sweep. Hydra only composes."""
    points, modes = [], set()

    @hydra.main(config_path=str(schema.CONF), config_name="config", version_base="1.3")
    def collect(composed: DictConfig) -> None:
        try:
            tree = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
        except OmegaConfBaseException as error:
            sys.exit(f"Error: {_reword(error)}")
        points.append((list(HydraConfig.get().overrides.task), tree))
        modes.add(HydraConfig.get().mode)

    arguments = [sys.argv[0], *as_typed(sys.argv[1:])]
    with tempfile.TemporaryDirectory() as scratch, replaced(sys, "argv", arguments):
        os.environ["RAY_SMOOTH_SCRATCH"] = scratch  # for the file that Hydra writes in a sweep
        collect()
    return points, RunMode.MULTIRUN in modes


def _run() -> None:
    points, sweeps = _composed()
    if sweeps:
        from ray_smooth.cli.sweep import sweep

        text, failures = sweep(points, config_flags(sys.argv[1:]))
        print(text, flush=True)
        if failures:
            raise SmoothError(
                f"{failures} of {len(points)} runs failed. The table gives the causes."
            )
        return
    for _, tree in points:  # none after --help
        settings = schema.validate(tree)
        if settings.self_test:
            from ray_smooth.cli.selftest import self_test

            print(self_test(settings), flush=True)
        else:
            print(api.run(settings), flush=True)


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        print(f"ray-smooth {VERSION}")
        return
    collect_garbage_rarely()
    log = logging.getLogger("ray_smooth")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then passes errors on to us
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with insistent_signals():
            _run()
    except SmoothError as error:
        sys.exit(f"Error: {error}")
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"Error: {_reword(error)}")
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the work that is saved.", file=sys.stderr)
        sys.exit(130)


def _reword(error: Exception) -> str:
    """Put one of Hydra's errors in our terms. It would advise adding a misspelt key."""
    if found := re.match(r"Could not override '([^']+)'", str(error)):
        if found[1] not in keys_of(schema.Settings):
            return unknown_key(found[1], schema.Settings)
    elif isinstance(error, MissingConfigException):
        group, _, option = str(error.missing_cfg_file).partition("/")
        if group in (*schema.GROUPS, "experiment"):
            return str(schema.unknown_option(group, option))
    cause = str(error).strip().partition("\n")[0]
    return f"{cause}\nWrite settings as key=value, and quote values that hold spaces or brackets."
