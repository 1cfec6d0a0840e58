"""Runs a job on every causal language model of transformers, shrunk, and judges its logits."""

import argparse
import json
import logging
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.shrunk import shrunk
from ray_smooth import SmoothError
from ray_smooth.modeling.loading import quiet
from tests import stages, tiny

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
KEPT, REFUSED, UNBUILT, CRASHED, WRONG = "kept", "refused", "not shrunk", "CRASHED", "WRONG"
_SETTINGS = {"data.samples": 4, "data.length": 64, "smooth.alpha": 0.7}
_SETTINGS |= {"evaluate.samples": 1, "evaluate.length": 32}


def judge(model_type: str, folder: Path) -> tuple[str, str]:
    """The outcome for one model, and its appliers or its cause."""
    try:
        with quiet():
            model = shrunk(model_type)
            source, kind = tiny.save(model, folder / "source"), type(model)
            expected = tiny.logits(kind.from_pretrained(source))
    except Exception as error:  # each model fails in its own way
        return UNBUILT, repr(error)
    try:
        result = stages.run(source, folder / "out", **_SETTINGS)
    except SmoothError as error:
        return REFUSED, str(error)
    except Exception as error:
        traceback.print_exc()
        return CRASHED, repr(error)
    with quiet():
        error = float((tiny.logits(kind.from_pretrained(result.model)) - expected).abs().max())
    if not error <= 1e-4 or not tiny.changed(tiny.tensors(source), tiny.tensors(result.model)):
        return WRONG, f"its logits moved by {error:.2g}"
    sites = json.loads((folder / "out/plan.json").read_text())["applied"]
    return KEPT, " ".join(dict.fromkeys(site["applier"] for site in sites))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for model_type in args.model_types:
        with tempfile.TemporaryDirectory() as folder:
            outcome, detail = judge(model_type, Path(folder))
        counts[outcome] += 1
        print(f"{model_type}: {outcome}: {' '.join(detail.split())[:300]}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(bool(counts[WRONG] or counts[CRASHED]))


if __name__ == "__main__":
    main()
