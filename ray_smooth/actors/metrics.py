"""A run's figures, as Ray metrics. jobs/grafana.json plots them."""

import threading
from typing import Self

from ray.util.metrics import Gauge

METRICS = {
    "stage": "1 for the stage that is running, and 0 for those before it",
    "progress": "The share of the stage that is done",
    "tokens_per_second": "Calibration's speed",
    "sites_searched": "Sites whose scales are chosen",
    "bytes_written": "Bytes of the input that are converted",
    "retries": "Actors that were lost and replaced",
    "gate_error": "The worst error that the gate has seen",
}
_REPEAT_SECONDS = 2.0  # Ray forgets a gauge once it has exported it


class Metrics:
    def __init__(self) -> None:
        self.run = ""
        self._gauges = {
            name: Gauge(f"smooth_{name}", text, ("run", "stage")) for name, text in METRICS.items()
        }
        self._values: dict[tuple[str, str, str], float] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)

    def set(self, name: str, value: float, stage: str = "all") -> None:
        self._values[name, self.run, stage] = value
        self._gauges[name].set(value, {"run": self.run, "stage": stage})

    def _repeat(self) -> None:
        while not self._closed.wait(_REPEAT_SECONDS):
            for (name, run, stage), value in self._values.copy().items():
                self._gauges[name].set(value, {"run": run, "stage": stage})

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
