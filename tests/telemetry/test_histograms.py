from prometheus_client import CollectorRegistry, Histogram, generate_latest

from deployments.telemetry.histograms import LoopHistogram


def test_a_loop_histogram_reads_like_the_librarys_own():
    bounds, ours, theirs = (0.5, 1, 10), CollectorRegistry(), CollectorRegistry()
    ours.register(lock_free := LoopHistogram("wait", "Seconds.", bounds, ("model",)))
    for histogram in (lock_free, Histogram("wait", "Seconds.", ["model"], buckets=bounds, registry=theirs)):
        for model, value in [("a", 0), ("a", 0.5), ("a", 0.75), ("a", 99), ('"b"', 10)]:
            histogram.labels(model).observe(value)
    expected = [line for line in generate_latest(theirs).splitlines() if b"_created" not in line]
    assert generate_latest(ours).splitlines() == expected
