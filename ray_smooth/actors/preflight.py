"""Checks, before any engine starts, that every node sees the same model and the same output."""

import uuid
from collections.abc import Mapping
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_smooth.actors.waiting import ActorLost, results
from ray_smooth.errors import SmoothError


def check_nodes(files: Mapping[Path, int], output: Path, timeout: float) -> None:
    """Raise unless every node that can hold an actor sees `files` at these sizes, and `output`."""
    _refuse_rays_own_folder(output)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if len(nodes) == 1:
        return  # the driver's own, which has read the model and written the output
    mark = output / f".preflight.{uuid.uuid4().hex}.tmp"
    mark.touch()
    try:
        calls = {
            f"node {node['NodeID'][:8]} ({node['NodeManagerAddress']})": _inspect.options(
                name="preflight",
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            ).remote(files, mark)
            for node in sorted(nodes, key=lambda node: node["NodeID"])
            if node["Resources"].keys() & {"CPU", "GPU"}
        }
        found = [(name, _answer(call, timeout)) for name, call in calls.items()]
    finally:
        mark.unlink()
    if problems := [f"\n  {name}: {problem}" for name, problem in found if problem]:
        raise SmoothError(
            f"Preflight failed on {len(problems)} of {len(found)} nodes:{''.join(problems[:8])}\n"
            "Every node must be up, and must mount the model and output_dir at the same paths."
        )


def _answer(call: object, timeout: float) -> str | None:
    try:
        return results([call], timeout)[0]
    except ActorLost as cause:
        return f"it did not answer ({cause})"


def problem_here(files: Mapping[Path, int], mark: Path) -> str | None:
    for path, length in files.items():
        try:
            with path.open("rb") as file:
                if (found := file.seek(0, 2)) != length:
                    return f"its {path} has {found} bytes, and the driver's has {length}"
        except OSError as error:
            return f"cannot read {path}: {error.strerror}"
    own = mark.with_name(f".preflight.{uuid.uuid4().hex}.tmp")
    try:
        own.write_bytes(b"ray-smooth")  # first, since it also refreshes an NFS client's view
        own.unlink()
    except OSError as error:
        return f"cannot write to {mark.parent}: {error.strerror}"
    return None if mark.exists() else f"its {mark.parent} is not the driver's"


_inspect = ray.remote(num_cpus=0)(problem_here)


def _refuse_rays_own_folder(output: Path) -> None:
    node = ray._private.worker.global_worker.node
    if node and output.is_relative_to(Path(node.get_session_dir_path()).resolve()):
        raise SmoothError(f"{output} lies in Ray's session folder, which will not outlive it.")
