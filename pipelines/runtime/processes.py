"""Work that can crash its process, done in other processes and without a cluster."""

import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor

from joblib.externals.loky import ProcessPoolExecutor, cpu_count, process_executor

from eigenslide.core.errors import SlideError

MAX_PROCESSES = 16


def map_isolated[T, R](
    work: Callable[[T], R], items: Sequence[T], *, crashed: Callable[[T], R]
) -> Generator[R]:
    """`work(item)` for each item in order, or `crashed(item)` for one that kills its process."""
    done, alone = 0, False
    while done < len(items):
        # A crash among several processes names no culprit, so one process goes on until it recurs.
        processes = 1 if alone else min(MAX_PROCESSES, cpu_count(), len(items) - done)
        pool = _new_pool(processes)
        try:
            for result in pool.map(work, items[done:]):
                done += 1
                yield result
        except BrokenExecutor:
            if processes == 1:
                yield crashed(items[done])
                done += 1
            alone = processes > 1
        finally:
            pool.shutdown(kill_workers=True)


class IsolatedProcess:
    """Runs one call at a time, and is replaced when a call kills it or hangs."""

    def __init__(self, *, timeout_s: float, niceness: int = 0) -> None:
        self._timeout_s, self._niceness = timeout_s, niceness
        self._pool = _new_pool(1, niceness=niceness)
        self._closed, self._turn, self._replacing = False, threading.Lock(), threading.Lock()

    def run[**P, R](self, work: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        with self._turn:
            try:
                result: R = self._pool.submit(work, *args, **kwargs).result(self._timeout_s)
            except BrokenExecutor, TimeoutError:
                with self._replacing:
                    if not self._closed:
                        self._pool.shutdown(kill_workers=True)
                        self._pool = _new_pool(1, niceness=self._niceness)
                raise SlideError("the process that read the slide crashed or hung") from None
        return result

    def close(self) -> None:
        """A `run` in another thread ends with an error."""
        with self._replacing:
            self._closed = True
            self._pool.shutdown(kill_workers=True)


def _new_pool(processes: int, *, niceness: int = 0) -> ProcessPoolExecutor:
    """Processes that ignore Ctrl-C, and that end with this one however it ends."""
    # Unlike the standard library's pool, loky doesn't run the caller's script again in each worker.
    return ProcessPoolExecutor(
        processes,
        initializer=_start,
        initargs=(os.getpid(), niceness),
        env={"PYTHONFAULTHANDLER": os.environ.get("PYTHONFAULTHANDLER", "")},
    )


def _start(parent: int, niceness: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(niceness)
    # loky would take a loaded encoder for a leak, and restart the process.
    process_executor._USE_PSUTIL = False
    threading.Thread(target=watch, daemon=True).start()
