"""The server's Prometheus metrics. No label holds anything that a request said."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from eigenslide.serving.jobs.records import Job
from eigenslide.training.predictor import Answer


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.model = Info("eigenslide_model", "The model that answers", registry=registry)
        self.alias_errors = Counter(
            "eigenslide_alias_errors", "Failures to follow the alias", registry=registry
        )
        self.jobs_held = Gauge("eigenslide_jobs_held", "Jobs that wait or run", registry=registry)
        self._jobs = Counter("eigenslide_jobs", "Finished jobs", ["state"], registry=registry)
        self._answers = Counter("eigenslide_answers", "Answers", ["outcome"], registry=registry)
        self._requests = Counter(
            "eigenslide_requests", "Requests", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "eigenslide_request_seconds", "Time to answer", ["route"], registry=registry
        )

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_answer(self, answer: Answer) -> Answer:
        scored = "unlike_training" if answer.unlike_training else "scored"
        self._answers.labels("not_scored" if answer.not_scored else scored).inc()
        return answer

    def count_job(self, job: Job) -> None:
        self._jobs.labels(job.state).inc()
        if job.answer:
            self.count_answer(job.answer)
