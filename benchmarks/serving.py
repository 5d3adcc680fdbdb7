"""A bounded load test of `serve` on loopback, beside `mlflow models serve`.

    python benchmarks/serving.py [--requests 10000] [--job WORKSPACE MODEL SLIDE]

Patients are synthetic, of 2,000 × 1,024. Each model is five fold models of the default size, and
each answer includes its top tiles. The client shares the machine with the server.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from servers import ARROW, JSON, Client, arrow_stream, server
from synthetic_cohort import write_cohort

import eigenslide

PATIENTS, TILES, WIDTH = 30, 2000, 1024
IDS = [f"p{index:06}" for index in range(PATIENTS)]
MODELS = {
    "anchored": {"eigenvectors": 8, "smoothing": 0.01, "epochs": 1},
    "abmil": {"learning_rate": 1e-4, "epochs": 1},
}
STORED, POSTED = "/v1/score/patient", "/v1/score/vectors"
CLIENTS = 2


def percentiles(seconds: list[float]) -> str:
    return "p50 {:.1f} ms, p99 {:.1f} ms".format(*np.percentile(seconds, (50, 99)) * 1000)


def rate(port: int, count: int, *request: object) -> float:
    def ask(_: int) -> None:
        client = Client(port)
        for _ in range(count // CLIENTS):
            client.ask(*request)

    Client(port).ask(*request)
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(ask, range(CLIENTS)))
    return count / (time.perf_counter() - began)


def against_mlflow(name: str, port: int, root: Path) -> None:
    features = eigenslide.FeatureStore(root / "store").open("bags")
    rows = features.table().to_table(["vector"], filter=f"patient_id = '{IDS[0]}'")
    vectors = features.bag(IDS[0]).features.tolist()
    posted = f"{POSTED}?recipe={features.recipe.fingerprint()}"
    ours = {
        "JSON": rate(port, 16, posted, json.dumps({"vectors": vectors}).encode(), JSON),
        "Arrow": rate(port, 40, posted, arrow_stream(rows), ARROW),
    }
    eigenslide.models_export(f"models:/{name}/1", root / name, workspace=root)
    table = {"columns": ["patient_id", "vector"], "data": [["p", row] for row in vectors]}
    body = json.dumps({"dataframe_split": table}).encode()
    words = ("mlflow", "models", "serve", "-m", root / name, "--env-manager", "local")
    with server(*words, "--workers", CLIENTS, health="/ping") as (their_port, _):
        rate(their_port, 4, "/invocations", body)
        theirs = rate(their_port, 8, "/invocations", body)
    for kind, each in ours.items():
        print(f"  posted as {kind}: {each:.2f}/s, {each / theirs:.1f}× MLflow's {theirs:.2f}/s")


def endurance(name: str, port: int, process: psutil.Process, root: Path, requests: int) -> None:
    """Any error ends the run. The alias moves after a fifth of the requests."""
    versions, sizes = set(), []

    def ask(first: int) -> None:
        client = Client(port)
        for number in range(first, requests, CLIENTS):
            versions.add(client.ask(STORED, {"patient_id": IDS[number % PATIENTS]})["version"])
            if number % (requests // 10) == 0:
                sizes.append(round(process.memory_info().rss / 1e6))

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        askers = pool.map(ask, range(CLIENTS))
        while len(sizes) < 3:
            time.sleep(0.1)
        eigenslide.models_promote(name, force=True, workspace=root)
        list(askers)
    print(
        f"  {requests:,} requests at {requests / (time.perf_counter() - began):.0f}/s, no errors, "
        f"versions {sorted(versions)}; resident MB at each tenth: {sizes}"
    )


def health_during_a_job(workspace: str, model: str, slide: str) -> None:
    flags = ("--workspace", workspace, "--slide-root", Path(slide).parent)
    with server("eigenslide", "serve", model, *flags) as (port, _):
        client, seconds, began = Client(port), [], time.perf_counter()
        job = client.ask("/v1/jobs", {"slides": [Path(slide).name]})
        while (job := client.ask(f"/v1/jobs/{job['id']}"))["state"] in ("queued", "running"):
            seconds.append(client.seconds("/healthz"))
            time.sleep(0.1)
    print(
        f"a job of {job['tiles_total']} tiles was {job['state']} in "
        f"{time.perf_counter() - began:.1f} s; {len(seconds)} health checks: {percentiles(seconds)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--job", nargs=3, metavar=("WORKSPACE", "MODEL", "SLIDE"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        cohort = write_cohort(root, patients=PATIENTS, tiles=TILES, width=WIDTH)
        for name in ("anchored", "anchored", "abmil"):
            options = {"model": name, "aggregator": name, "set": MODELS[name], "report": False}
            eigenslide.tune(**cohort | options, bootstraps=50)
        for name in MODELS:
            for summary in root.glob("store/_eigenslide/sets/bags/derived/**/*.npy"):
                summary.unlink()
            words = ("eigenslide", "serve", f"models:/{name}@champion", "--workspace", root)
            with server(*words) as (port, process):
                client = Client(port)
                seconds = [client.seconds(STORED, {"patient_id": each}) for each in IDS * 6]
                print(f"{name}\n  a patient's first request: {percentiles(seconds[:PATIENTS])}")
                print(f"  later ones: {percentiles(seconds[PATIENTS:])}")
                against_mlflow(name, port, root)
                if name == "anchored" and arguments.requests:
                    endurance(name, port, process, root, arguments.requests)
    if arguments.job:
        health_during_a_job(*arguments.job)


if __name__ == "__main__":
    main()
