"""A program that kills some processes once the one that started it has ended, however it ended."""

import sys
from contextlib import suppress

import psutil


def _watch(pids: list[str]) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    # Standard input is a pipe, which closes with its other end.
    sys.stdin.read()
    for process in processes:
        # psutil spares a later process that was given the same id.
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _watch(sys.argv[1:])
