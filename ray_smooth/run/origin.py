"""What a saved result depends on, and whether that is still so."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_smooth.run.job import Job
from ray_smooth.run.output import Output
from ray_smooth.stats.store import MANIFEST_KEYS
from ray_smooth.utils.records import Record, saved_record

FP8_RANGES = "FP8 ranges"
_UNRECORDED = {FP8_RANGES: "without headroom"}  # what a record that lacks the key was built from


@dataclass(frozen=True)
class Origin:
    """All that a result depends on, as its record holds it."""

    # The user's choices. A finished result of other inputs is replaced only with overwrite=true.
    inputs: Mapping[str, Any]
    # Digests of what it was built from. If one changes, the result is stale and is redone.
    # None stands for something that is no longer there to compare with.
    built_from: Mapping[str, str | None] = field(default_factory=dict)

    def record(self) -> Record:
        return {"inputs": self.inputs, "built_from": self.built_from}

    def changes(self, saved: Record, job: Job, output: Output) -> str:
        """Names the inputs that differ from the saved record's, if any do."""
        theirs, ours = saved["inputs"], self.inputs
        if saved["format_version"] == 1 and "weights" in ours and _same_weights(job, output):
            theirs = theirs | {"weights": ours["weights"]}
        changed = sorted(key for key in {*theirs, *ours} if theirs.get(key) != ours.get(key))
        return f"changed: {', '.join(changed)}" if changed else ""

    def is_that_of(self, saved: Record, job: Job, output: Output) -> bool:
        theirs = _UNRECORDED | saved.get("built_from", {})
        stale = any(
            digest and theirs.get(name) not in (None, digest)
            for name, digest in self.built_from.items()
        )
        return not stale and not self.changes(saved, job, output)


def _same_weights(job: Job, output: Output) -> bool:
    """Whether a run of format 1 had this job's weights, as far as its manifest tells."""
    manifest, shards = saved_record(output.stats.record, MANIFEST_KEYS), job.weights.shards
    if not manifest or manifest["inputs"].get("model") != shards.stamp():
        return True
    return bool(manifest["weights"] == shards.sample_digest())
