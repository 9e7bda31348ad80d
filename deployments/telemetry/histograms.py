"""Histograms without the locks of `prometheus_client`, which are too slow for a value that every token records."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Buckets:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class LoopHistogram(Collector):
    """A histogram that only the event loop's thread touches."""

    def __init__(self, name: str, meaning: str, bounds: tuple[float, ...], labels: tuple[str, ...]) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self._bounds = [*map(floatToGoString, bounds), "+Inf"]
        self._buckets: defaultdict[tuple[str, ...], Buckets] = defaultdict(lambda: Buckets(bounds))

    def labels(self, *values: str) -> Buckets:
        return self._buckets[values]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, buckets in self._buckets.items():
            family.add_metric(values, list(zip(self._bounds, accumulate(buckets.counts), strict=True)), buckets.total)
        yield family
