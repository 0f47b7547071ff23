"""`/metrics`, and one log line per request. Neither holds text from a client."""

import logging
import time
from collections.abc import Iterator

from flask import Blueprint, Response, g, request
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lfm2_diffusion.backends.budget import throttling
from lfm2_diffusion.engine.job import Job
from lfm2_diffusion.engine.service import Service

BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 600)
METHODS = {"GET", "HEAD", "POST", "OPTIONS", "PUT", "PATCH", "DELETE"}
# Polled, or fetched by the dozen with the page.
UNLOGGED = {"probes.health", "probes.ready", "telemetry.metrics", "static"}

log = logging.getLogger(__name__)


class ServiceCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        scheduler, (periods, seconds) = self._service.scheduler, throttling()
        yield GaugeMetricFamily("lfm2_ready", "1 while the model takes work.", self._service.readiness()["ready"])
        yield GaugeMetricFamily("lfm2_busy", "1 while the model is writing.", scheduler.busy)
        yield GaugeMetricFamily("lfm2_queue_length", "Requests waiting for the model.", scheduler.waiting)
        yield GaugeMetricFamily(
            "lfm2_open_requests", "Being planned, waiting, running or being read.", scheduler.open_jobs
        )
        totals = scheduler.totals
        yield CounterMetricFamily("lfm2_passes", "Runs of the network, counted for each answer.", totals.passes)
        yield CounterMetricFamily("lfm2_completion_tokens", "Tokens of finished answers.", totals.tokens)
        yield CounterMetricFamily("lfm2_prompt_tokens", "Tokens of their prompts.", totals.prompt_tokens)
        yield CounterMetricFamily("lfm2_cached_tokens", "Those of them that were reused.", totals.cached_tokens)
        if batcher := self._service.batcher:
            yield CounterMetricFamily("lfm2_batches", "Runs of the network, which passes share.", batcher.batches)
            yield GaugeMetricFamily("lfm2_open_answers", "Answers being written.", len(batcher.running))
            yield GaugeMetricFamily("lfm2_pool_bytes", "Room taken by caches, in use or kept.", batcher.kv_cache.bytes)
            yield GaugeMetricFamily(
                "lfm2_pool_limit_bytes", "The most that they may take.", batcher.kv_cache.limit_bytes
            )
        yield CounterMetricFamily("lfm2_cpu_throttled_periods", "Periods in which the CPU quota ran out.", periods)
        yield CounterMetricFamily("lfm2_cpu_throttled_seconds", "Time held back by the CPU quota.", seconds)


def blueprint(service: Service) -> Blueprint:
    routes = Blueprint("telemetry", __name__)
    registry = CollectorRegistry()
    registry.register(ServiceCollector(service))
    ProcessCollector(registry=registry)
    requests = Counter("lfm2_requests", "Requests by how they ended.", ["route", "outcome"], registry=registry)
    waits = Histogram("lfm2_wait_seconds", "From arrival to the first pass.", buckets=BUCKETS, registry=registry)
    reveals = Histogram(
        "lfm2_first_reveal_seconds", "From arrival to the first reveal.", buckets=BUCKETS, registry=registry
    )

    @routes.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.before_app_request
    def start_clock() -> None:
        g.began = time.monotonic()

    @routes.after_app_request
    def record_at_close(response: Response) -> Response:
        if request.endpoint in UNLOGGED:
            return response
        method = request.method if request.method in METHODS else "-"
        route = request.url_rule.rule if request.url_rule else "-"
        refusal = g.get("outcome", "done" if response.status_code < 400 else "invalid_request")
        began: float = g.began
        job: Job | None = g.get("job")

        def record() -> None:
            outcome = job.outcome if job and response.status_code < 400 else refusal
            line = f"{method} {route} {response.status_code} {outcome} seconds={time.monotonic() - began:.3f}"
            requests.labels(route, outcome).inc()
            if job and job.wait_seconds is not None:
                waits.observe(job.wait_seconds)
                prompt_tokens = len(job.plans[0].prompt.ids)
                line += f" wait={job.wait_seconds:.3f} prompt={prompt_tokens} tokens={job.tokens} passes={job.passes}"
            if job and job.first_reveal_seconds is not None:
                reveals.observe(job.first_reveal_seconds)
            log.info("%s", line)

        if response.direct_passthrough:  # a file, which the server closes without telling the response
            record()
        else:
            response.call_on_close(record)
        return response

    return routes
