"""Embedding jobs to disturb, and their rows as plain `lancedb` sees them."""

import os
import subprocess
from collections import defaultdict

import lancedb
from command_line import COMMAND
from servers import wait_until

SLIDES = 20
RECIPE = {"features": "set", "tile_px": 32, "precision": "fp32"}


class Job:
    """`eigenslide embed`, running in the background."""

    def __init__(self, source, encoder, store, *more, env=None, prefix=()):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in RECIPE.items()]
        words = [source, "--encoder", encoder, "--store", store, "--keep-background", *flags, *more]
        self.process = subprocess.Popen(
            [*prefix, *COMMAND, "embed", *map(str, words)],
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def reach(self, moment, **options):
        def reached():
            assert self.process.poll() is None, self.process.stdout.read()
            return moment()

        return wait_until(reached, **options)

    def ends_with(self, status):
        """What the job printed, which must be free of tracebacks and of Ray's own notices."""
        printed, _ = self.process.communicate(timeout=600)
        assert self.process.returncode == status, printed
        assert not [noise for noise in ("Traceback", "raylet", ".rs:") if noise in printed], printed
        return printed


def table_files(store, kind):
    return set((store / "set.lance" / kind).glob("*"))


def has_committed(store):
    """The table's first version is the empty one."""
    return sum(file.suffix == ".manifest" for file in table_files(store, "_versions")) > 1


def rows_by_slide(store, s3=None):
    options = s3 and {
        "endpoint": s3.options["endpoint_url"],
        "region": s3.options["region_name"],
        "access_key_id": s3.options["aws_access_key_id"],
        "secret_access_key": s3.options["aws_secret_access_key"],
        "allow_http": "true",
    }
    database = lancedb.connect(str(store), storage_options=options)
    slides = defaultdict(list)
    if "set" in database.list_tables().tables:
        for row in database.open_table("set").to_arrow().to_pylist():
            slides[row["slide_id"]].append((row["patient_id"], row["x"], row["y"], row["vector"]))
    return {slide_id: sorted(rows) for slide_id, rows in slides.items()}


def differing(rows, clean):
    """The slides that are there but not whole, not once, or not with a clean run's vectors."""
    return [slide_id for slide_id in rows if rows[slide_id] != clean[slide_id]]


def assert_complete(rows, clean):
    assert sorted(rows) == sorted(clean)
    assert not differing(rows, clean)
