"""Finding the slide or encoder that kills its process, which Ray would otherwise retry for ever."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from eigenslide.store.errors import JobError
from eigenslide.store.layout import short_hash
from eigenslide.store.locations import read_file, write_file

T = TypeVar("T")

CALLS_PER_PROCESS = 2
ATTEMPTS_ALONE = 2
ATTEMPTS_TO_LOAD = 3
CRASHED = "reading it crashed the worker on every attempt; the file is probably damaged"

_turns = threading.Semaphore(CALLS_PER_PROCESS)
_queue_for_turns = threading.Lock()


class Attempts:
    """Counts attempts in the store before they begin, since a crash leaves no time to."""

    def __init__(self, folder_uri: str) -> None:
        self.folder_uri = folder_uri

    def run(
        self,
        items: dict[str, T],
        work: Callable[[Sequence[T]], None],
        give_up: Callable[[T], None],
    ) -> None:
        """Work on the items together. If that was begun before, work on each one alone."""
        with _taking_turns(1):
            if self._begin(short_hash(*items)) == 1:
                work(list(items.values()))
                return
        with _taking_turns(CALLS_PER_PROCESS):
            for key, item in items.items():
                name = short_hash("alone", key)
                if self._begin(name) > ATTEMPTS_ALONE:
                    give_up(item)
                else:
                    work([item])
                    write_file(f"{self.folder_uri}/{name}", b"0")

    def load(self, load: Callable[[], T]) -> T:
        """Load this actor's encoders, unless that has killed the actor several times running."""
        import ray

        name = f"load-{ray.get_runtime_context().get_actor_id()}"
        if self._begin(name) > ATTEMPTS_TO_LOAD:
            raise JobError(
                f"loading the encoder killed its worker {ATTEMPTS_TO_LOAD} times, most likely for "
                "lack of memory; use fewer --actors, larger nodes or a smaller encoder"
            )
        loaded = load()
        write_file(f"{self.folder_uri}/{name}", b"0")
        return loaded

    def _begin(self, name: str) -> int:
        uri = f"{self.folder_uri}/{name}"
        count = int(read_file(uri) or 0) + 1
        write_file(uri, b"%d" % count)
        return count


@contextmanager
def _taking_turns(count: int) -> Iterator[None]:
    """Taking every turn keeps other calls out, so that a crash is charged to the right slide."""
    with ExitStack() as turns:
        with _queue_for_turns:
            for _ in range(count):
                turns.enter_context(_turns)
        yield
