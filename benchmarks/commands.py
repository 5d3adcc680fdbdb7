"""Every command, Python call and endpoint, on a synthetic cohort and on one ten times as large.

    python benchmarks/commands.py [--slides 20]

The encoder is the demo's tiny one, so what shows is the cost of everything else. A Python call runs
in a process that has imported its libraries already. Endpoints get ten times the tiles.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from processes import eigenslide as command
from servers import ARROW, Client, arrow_stream, server

import eigenslide
from eigenslide.cli.commands import COMMANDS
from eigenslide.cli.main import flag_of
from eigenslide.core.tables import write_csv
from eigenslide.pipelines.encoders import write_random_encoder
from eigenslide.pipelines.slides import write_synthetic_slide

GROWTH = 10
MODEL = "models:/m@champion"

Step = tuple[str, list[object], dict[str, object]]


def steps(inputs: Path, out: Path) -> Iterator[Step]:
    cohort = {"features": "a", "labels": inputs / "y.csv", "target": "y", "split_column": "split"}
    of_a = {"features": "a"}
    yield "init", [out / "study.yaml"], {}
    yield "encoders", [], {}
    yield "check", [inputs / "study.yaml"], {}
    yield "embed", [inputs / "slides"], {"encoder": inputs / "encoder", **of_a}
    yield "cohort", [inputs / "y.csv"], {"target": "y", **of_a}
    yield "tune", [], {"model": "m", "aggregator": "mean", **cohort}
    yield "run", [inputs / "study.yaml"], {}
    yield "probe", [], cohort
    yield "evaluate", [MODEL], cohort
    yield "compare", ["models:/m/1", "models:/m/2"], {}
    yield "predict", [MODEL], of_a
    yield "heatmap", [MODEL], {}
    yield "models list", [], {}
    yield "models promote", ["m"], {}
    yield "models rollback", ["m"], {}
    yield "models export", [MODEL, out / "model"], {}
    yield "export", [out / "files"], {"layout": "trident", **of_a}
    yield "import", [out / "files"], {"features": "b"}
    for name in ("list", "status", "verify", "clean"):
        yield f"store {name}", [], {}
    yield "store report", [], of_a
    yield "store search", [], {"slide": "s0", "x": 1000, "y": 800, **of_a}
    yield "store tag", ["kept"], {}
    yield "store reassign", [], {"slide": "s0", "patient": "other"}
    yield "store delete", [], {"slide": "s1"}


def write_inputs(folder: Path, count: int) -> None:
    (folder / "slides").mkdir(parents=True)
    for number in range(count):
        write_synthetic_slide(folder / f"slides/s{number}.svs", seed=number, planted=number % 2 > 0)
    rows = [(f"s{n}", n % 2, "test" if n < count // 5 else "train") for n in range(count)]
    write_csv(str(folder / "y.csv"), ("patient_id", "y", "split"), rows)
    write_random_encoder(folder / "encoder")
    embed = {"source": "slides", "features": "a", "encoder": "encoder"}
    tune = {"labels": "y.csv", "target": "y", "split_column": "split", "model": "m"}
    study = {"embed": embed, "tune": tune | {"aggregator": "mean"}}
    (folder / "study.yaml").write_text(json.dumps(study))


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def time_verbs(inputs: Path, times: dict[str, dict[str, float]], size: str) -> None:
    verbs = {each.name: getattr(eigenslide, each.function) for each in COMMANDS}
    for name, arguments, options in steps(inputs, inputs / "cli"):
        flags = [f"{flag_of(key)}={value}" for key, value in options.items()]
        words = [*name.split(), *arguments, *flags, f"--workspace={inputs / 'cli'}"]
        times[name][f"command, {size}"] = command(*words).seconds
    for name, arguments, options in steps(inputs, inputs / "python"):
        call = partial(verbs[name], *arguments, **options, workspace=inputs / "python")
        times[name][f"Python, {size}"] = timed(call)


def time_endpoints(inputs: Path) -> None:
    flags = ("--workspace", inputs / "cli", "--slide-root", inputs / "slides")
    with server("eigenslide", "serve", MODEL, *flags) as (port, _):
        client = Client(port)
        model = client.ask("/v1/model")
        width = model["recipe"]["width"]
        posted = f"/v1/score/vectors?recipe={model['recipe_fingerprint']}"

        def job(path: str, *body: Any) -> None:
            state = client.ask(path, *body)
            while (state := client.ask(f"/v1/jobs/{state['id']}"))["state"] != "done":
                assert state["state"] != "failed", state
                time.sleep(0.02)

        def requests(scale: int) -> dict[str, Callable[[], object]]:
            vectors = np.random.default_rng(0).random((1000 * scale, width)).tolist()
            as_json = json.dumps({"vectors": vectors}).encode()
            as_arrow = arrow_stream(pa.table({"vector": vectors}))
            names = [f"s{number}.svs" for number in range(scale)]
            part = (
                b'--x\r\nContent-Disposition: form-data; name="slides"; filename="%b"\r\n\r\n%b\r\n'
            )
            form = b"".join(
                part % (n.encode(), (inputs / "slides" / n).read_bytes()) for n in names
            )
            upload = form + b"--x--\r\n", "multipart/form-data; boundary=x"
            return {
                "score/vectors, JSON": partial(client.ask, posted, as_json),
                "score/vectors, Arrow": partial(client.ask, posted, as_arrow, ARROW),
                "jobs": partial(job, "/v1/jobs", {"slides": names}),
                "uploads": partial(job, "/v1/uploads", *upload),
                "score/patient": partial(client.ask, "/v1/score/patient", {"patient_id": "s2"}),
                "heatmap": partial(client.ask, "/v1/heatmap", {"slide_id": "s2"}),
                "model": partial(client.ask, "/v1/model"),
            }

        small, large = requests(1), requests(GROWTH)
        for name in small:
            medians = (np.median([timed(each[name]) for _ in range(3)]) for each in (small, large))
            print(f"| `/v1/{name}` | " + " | ".join(f"{1000 * s:,.0f} ms" for s in medians) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=20, help="of the smaller cohort")
    arguments = parser.parse_args()
    times: dict[str, dict[str, float]] = defaultdict(dict)
    with tempfile.TemporaryDirectory() as scratch:
        for count in (arguments.slides, GROWTH * arguments.slides):
            write_inputs(inputs := Path(scratch, str(count)), count)
            time_verbs(inputs, times, str(count))
            print(f"endpoints, with {count} slides in the store")
            time_endpoints(inputs)
        columns = sorted(times["init"], key=lambda column: column[0], reverse=True)
        print(f"| Seconds | {' | '.join(columns)} |")
        for name, row in times.items():
            print(f"| `{name}` | " + " | ".join(f"{row[c]:.2f}" for c in columns) + " |")


if __name__ == "__main__":
    main()
