"""Progress on standard error: a bar on a terminal, and a log line now and then elsewhere."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

LOG_EVERY_S = 30
STALL_S = 60

console = Console(stderr=True, markup=False, emoji=False, highlight=False)
log = logging.getLogger(__name__)


class Meter:
    """Counts finished work."""

    def __init__(self, bar: Progress, title: str, total: float | None, unit: str) -> None:
        self._bar, self._title, self._total, self._unit = bar, title, total, unit
        self._task = bar.add_task(title, total=total, status="starting")
        self._done = 0.0
        self.note = ""
        """Shown after the count."""
        self._logged = self._advanced = time.monotonic()

    def advance(self, amount: float = 1, *, total: float | None = None) -> None:
        """Add finished work. `total` revises an estimate."""
        self._done += amount
        self._total = total or self._total
        now = self._advanced = time.monotonic()
        of_total = f" of {self._total:,.0f}" if self._total else ""
        self._bar.update(self._task, completed=self._done, total=self._total)
        rate = self._bar.tasks[0].speed
        parts = f"{self._done:,.0f}{of_total} {self._unit}", rate and f"{rate:,.1f}/s", self.note
        status = ", ".join(str(part) for part in parts if part)
        self._bar.update(self._task, status=status)
        if self._bar.disable and now - self._logged > LOG_EVERY_S:
            self._logged = now
            left = (
                f", {(self._total - self._done) / rate:,.0f} s left" if self._total and rate else ""
            )
            log.info("%s: %s%s", self._title, status, left)

    def explain_stalls(self, waiting_for: Callable[[], str], finished: threading.Event) -> None:
        """Say what the work waits for, once for every `STALL_S` in which none of it finishes."""
        said = self._advanced
        while not finished.wait(STALL_S / 10):
            if (now := time.monotonic()) - max(said, self._advanced) > STALL_S:
                said, idle_s = now, now - self._advanced
                cause = waiting_for()
                # Asking can take seconds, in which the work may have ended.
                if not finished.is_set():
                    log.info(
                        "%s: nothing finished for %.0f s; waiting for %s",
                        self._title,
                        idle_s,
                        cause,
                    )


@contextmanager
def track(
    title: str, *, total: float | None, unit: str, waiting_for: Callable[[], str] | None = None
) -> Iterator[Meter]:
    """Show a bar with the rate and the time left for the length of the block."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=300,
        redirect_stdout=False,
    ) as bar:
        meter, finished = Meter(bar, title, total, unit), threading.Event()
        if waiting_for:
            explain = partial(meter.explain_stalls, waiting_for, finished)
            threading.Thread(target=explain, daemon=True).start()
        try:
            yield meter
        finally:
            finished.set()
