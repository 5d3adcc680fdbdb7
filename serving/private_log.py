"""Logging an error without its message, which may hold a patient's id or a slide's name."""

import logging
import traceback

log = logging.getLogger(__name__)


def log_error(doing: str, error: BaseException) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    where = " < ".join(f"{frame.filename}:{frame.lineno}" for frame in frames[:-4:-1])
    log.error("%s failed with %s at %s", doing, type(error).__name__, where)
