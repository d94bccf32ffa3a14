"""The timer, on a model of a GPU whose clock the test controls."""

import pytest

from terrazzo.bench.hardware import run

FLUSH_SECONDS = 100e-6


class ModelGpu:
    """Work starts once it has been queued and the work before it has ended."""

    def __init__(self):
        self.host = self.busy_until = 0.0
        self.is_cold = False

    def queue(self, host_seconds, gpu_seconds):
        self.host += host_seconds
        self.busy_until = max(self.busy_until, self.host) + gpu_seconds

    def flush(self):
        self.queue(5e-6, FLUSH_SECONDS)
        self.is_cold = True

    def call(self, host_seconds):
        self.queue(host_seconds, 20e-6 if self.is_cold else 1e-6)
        self.is_cold = False

    def synchronize(self):
        self.host = max(self.host, self.busy_until)

    def library_stream(self):
        return 0


class ModelEvent:
    def __init__(self, gpu, stream, is_timed):
        gpu.queue(1e-6, 0)
        self.gpu, self.handle = gpu, gpu.busy_until

    def has_happened(self):
        return self.gpu.host >= self.handle

    def milliseconds_until(self, other):
        return (other.handle - self.handle) * 1e3


def test_a_time_is_the_gpus_with_a_cold_cache_or_says_that_it_is_not(monkeypatch):
    monkeypatch.setattr(run, "GpuEvent", ModelEvent)
    gpu, host_seconds = ModelGpu(), {"quick": 10e-6, "slow": 2e-3, "hopeless": 1.0}
    calls = {name: lambda seconds=seconds: gpu.call(seconds) for name, seconds in host_seconds.items()}
    samples = run.race(gpu, calls, gpu.flush)
    for name in ("quick", "slow"):
        assert samples[name].gpu == pytest.approx([20e-6] * len(samples[name].gpu), rel=1e-6)
        assert len(samples[name].gpu) >= run.ROUNDS and not samples[name].is_host_bound
    assert samples["hopeless"].is_host_bound
