"""Counts what the engine does, for Prometheus and for the log."""

import logging
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from types import SimpleNamespace

import pynvml
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from soar.runtime.async_llm import Choice
from soar.runtime.engine.core import Engine

logger = logging.getLogger("soar")

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BOUNDS = tuple(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5))  # seconds


class Histogram:
    """A histogram of seconds. prometheus-client's takes a lock and scans its buckets: too much for every token."""

    def __init__(self, name: str, about: str) -> None:
        self._name, self._about = name, about
        self._counts, self._sum = [0] * (len(BOUNDS) + 1), 0.0
        self._logged = 0, 0.0  # the count and the sum at the last `recent_mean`

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(BOUNDS, seconds)] += 1
        self._sum += seconds

    def recent_mean(self) -> str:
        """Returns the mean of the samples since the last call, for the log."""
        old_count, old_sum = self._logged
        new_count, new_sum = self._logged = sum(self._counts), self._sum
        return f"{1e3 * (new_sum - old_sum) / (new_count - old_count):.1f} ms" if new_count > old_count else "-"

    def family(self) -> Metric:
        buckets = list(zip([*map(str, BOUNDS), "+Inf"], accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._about, buckets, self._sum)


class Metrics:
    """The counts of one engine. It is also their Prometheus collector."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._gpu = engine, _nvml_handle(engine)
        self._first_token = Histogram("soar_time_to_first_token_seconds", "From arrival to the first token.")
        self._gap = Histogram("soar_inter_token_latency_seconds", "Between two tokens of a reply.")
        self._whole = Histogram("soar_e2e_request_latency_seconds", "From arrival to the last token.")
        self._prompt_tokens = self._cached_tokens = self._generated = 0
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._logged = time.monotonic(), 0, 0
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def observe(self, advanced: list[Choice]) -> None:
        """Counts one step. It runs on the engine's thread, and no other writes these counts."""
        now = time.monotonic()
        for choice in advanced:
            sequence = choice.sequence
            if reason := sequence.finish_reason:
                self._finished[reason] += 1
                if reason in ("abort", "error"):
                    continue
                self._whole.add(now - choice.stream.arrived)
            if choice.last_token_time is not None:
                self._gap.add(now - choice.last_token_time)
            else:
                self._first_token.add(now - choice.stream.arrived)
                if sequence.choice == 0:
                    self._prompt_tokens += sequence.prompt_length
                    self._cached_tokens += sequence.cached_tokens or 0
            generated = len(sequence.tokens) - sequence.prompt_length
            self._generated += generated - choice.counted_tokens
            choice.last_token_time, choice.counted_tokens = now, generated

    def collect(self) -> Iterator[Metric]:
        scheduler = self._engine.scheduler
        yield from (histogram.family() for histogram in (self._first_token, self._gap, self._whole))
        yield CounterMetricFamily("soar_prompt_tokens", "Prompt tokens, cached or not.", self._prompt_tokens)
        yield CounterMetricFamily("soar_prefix_cache_hits", "Prompt tokens found in the cache.", self._cached_tokens)
        yield CounterMetricFamily("soar_generation_tokens", "Tokens generated.", self._generated)
        yield CounterMetricFamily("soar_num_preemptions", "Times a sequence gave up its pages.", scheduler.preemptions)
        finished = CounterMetricFamily("soar_requests_finished", "Sequences that have ended.", labels=["reason"])
        for reason, count in self._finished.items():
            finished.add_metric([reason], count)
        yield finished
        yield GaugeMetricFamily("soar_num_requests_running", "Sequences in the batch.", len(scheduler.running))
        yield GaugeMetricFamily("soar_num_requests_waiting", "Sequences in the queue.", len(scheduler.waiting))
        usage = scheduler.cache.usage
        yield GaugeMetricFamily("soar_kv_cache_usage_ratio", "The share of pages that sequences hold.", usage)
        if states := scheduler.cache.states:
            about = "The state slots that sequences own, as a share of the most that they may."
            yield GaugeMetricFamily("soar_state_slot_usage_ratio", about, states.usage)
            yield GaugeMetricFamily("soar_state_snapshots", "Saved states, for prefix hits.", states.pool.snapshots)
        if counts := self._engine.stepper.draft_counts:
            drafts, tokens, accepted = counts
            yield CounterMetricFamily("soar_spec_decode_num_drafts", "Drafts that were checked.", drafts)
            yield CounterMetricFamily("soar_spec_decode_num_draft_tokens", "Tokens that were drafted.", tokens)
            yield CounterMetricFamily("soar_spec_decode_num_accepted_tokens", "Drafted tokens accepted.", accepted)
        if gpu := self._read_gpu():
            yield GaugeMetricFamily("soar_gpu_memory_used_bytes", "The GPU memory that all processes hold.", gpu[0])
            yield GaugeMetricFamily("soar_gpu_utilization_ratio", "The share of time that a kernel ran.", gpu[1])

    def log(self) -> None:
        """Logs one line about the time since the last call, unless the engine was idle."""
        before, self._logged = self._logged, (time.monotonic(), self._prompt_tokens, self._generated)
        seconds, prompt, generated = (new - old for new, old in zip(self._logged, before, strict=True))
        scheduler = self._engine.scheduler
        if not generated and not self._engine.has_work:
            return
        parts = [
            f"{prompt / seconds:.0f} tokens/s in, {generated / seconds:.0f} out",
            f"first token {self._first_token.recent_mean()}, next {self._gap.recent_mean()}",
            f"{len(scheduler.running)} running, {len(scheduler.waiting)} waiting, {scheduler.preemptions} preempted",
            f"KV {scheduler.cache.usage:.0%}, hits {self._cached_tokens / max(self._prompt_tokens, 1):.0%}",
        ]
        if states := scheduler.cache.states:
            parts.append(f"states {states.usage:.0%}, {states.pool.snapshots} snapshots")
        if counts := self._engine.stepper.draft_counts:
            parts.append(f"drafts {counts.acceptance:.0%} right")
        if gpu := self._read_gpu():
            parts.append(f"GPU {gpu[1]:.0%}, {gpu[0] / 1e9:.1f} GB")
        logger.info(" | ".join(parts))

    def _read_gpu(self) -> tuple[int, float] | None:
        """Returns the GPU's bytes in use and its utilisation, if NVML gives them."""
        if self._gpu is not None:
            with suppress(pynvml.NVMLError):
                busy = pynvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu / 100
                return pynvml.nvmlDeviceGetMemoryInfo(self._gpu).used, busy
        return None


def by_replica(measured: dict[str, list[Metric]]) -> bytes:
    """Returns the metrics of several engines in Prometheus' format, with each sample labelled by its replica."""
    merged: dict[str, Metric] = {}
    for replica, families in measured.items():
        for family in families:
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                whole.add_sample(sample.name, {"replica": replica, **sample.labels}, sample.value)
    return generate_latest(SimpleNamespace(collect=merged.values))


def _nvml_handle(engine: Engine) -> object:
    """Returns NVML's handle of the engine's GPU, or None without a GPU or without NVML."""
    if (launcher := engine.backend.launcher) and (bus_id := launcher.device.bus_id):
        try:
            pynvml.nvmlInit()
            return pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
        except pynvml.NVMLError as error:
            logger.warning("The metrics leave out the GPU, because NVML reports: %s.", error)
    return None
