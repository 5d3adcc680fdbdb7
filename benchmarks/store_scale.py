"""The store at two sizes ten times apart, on synthetic vectors, and its reads against HDF5.

python benchmarks/store_scale.py [--slides 5000] [--real WORKSPACE/store SET]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import cv2
import h5py
import numpy as np
from processes import eigenslide

from eigenslide.pipelines.encoders import write_random_encoder
from eigenslide.store import FeatureSet, FeatureStore, Recipe, SlideRecord, similar

TILES_PER_SLIDE, WIDTH, CLUSTERS = 1000, 32, 2000
QUERIES = 50


def median_ms(call: Callable[[object], object], arguments: Iterable[object]) -> float:
    times = []
    for argument in arguments:
        began = time.perf_counter()
        call(argument)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def write_clam(path: Path, vectors: np.ndarray) -> None:
    """As CLAM writes them: single precision, in chunks of one row."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, array in (("features", vectors), ("coords", grid(len(vectors)))):
            file.create_dataset(name, data=array, chunks=(1, array.shape[1]), maxshape=(None, None))


def write_contiguous(path: Path, vectors: np.ndarray) -> None:
    """CLAM's names and precision, in the layout that HDF5 reads fastest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = vectors, grid(len(vectors))


def grid(tiles: int) -> np.ndarray:
    return 256 * np.column_stack(np.divmod(np.arange(tiles), 100))


def ingest(root: Path, slides: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLUSTERS, WIDTH))
    for number in range(slides):
        noise = random.normal(scale=0.5, size=(TILES_PER_SLIDE, WIDTH))
        vectors = (random.choice(centres, TILES_PER_SLIDE) + noise).astype(np.float32)
        write_contiguous(root / "h5_files" / f"s{number}.h5", vectors)
        (tiles := root / "tiles" / f"p{number}").mkdir(parents=True)
        for name in "ab":
            cv2.imwrite(
                str(tiles / f"{name}.png"), random.integers(256, size=(32, 32, 3), dtype="u1")
            )
    where, encoder = ["--workspace", root], write_random_encoder(root / "encoder")
    importing = ["import", root / "h5_files", "--features", "imported", *where]
    embedding = ["embed", root / "tiles", "--patient-folders", "--encoder", encoder]
    embedding += ["--features", "embedded", *where]
    imported, import_again = eigenslide(*importing), eigenslide(*importing)
    embedded, embed_again = eigenslide(*embedding), eigenslide(*embedding)
    assert imported.result["tiles"] == slides * TILES_PER_SLIDE
    assert embedded.result["slides_done"] == embed_again.result["slides_skipped"] == slides
    return {
        "import, ms a slide beyond an idle run": 1000
        * (imported.seconds - import_again.seconds)
        / slides,
        "import, peak MB": imported.own_mb,
        "import with nothing to do, s": import_again.seconds,
        "embed, ms a slide after start-up": 1000 * embedded.result["timing"]["work_s"] / slides,
        "embed, driver's peak MB": embedded.own_mb,
        "embed with nothing to do, s": embed_again.seconds,
        "store status, s": eigenslide("store", "status", "--features", "imported", *where).seconds,
        "store verify, s": eigenslide("store", "verify", "--features", "imported", *where).seconds,
    } | search(FeatureStore(root / "store").open("imported"))


def search(features: FeatureSet) -> dict[str, float]:
    """Queries are stored tiles, and a tile doesn't count as its own neighbour."""
    began = time.perf_counter()
    similar.ensure_index(features)
    index_s, table = time.perf_counter() - began, features.table()
    rows = np.sort(np.random.default_rng(0).choice(table.count_rows(), QUERIES, replace=False))
    queries = np.stack(table.take(rows, columns=["vector"])["vector"].to_numpy()).astype("f4")
    found = 0
    for query in queries:
        nearest = {"column": "vector", "q": query, "k": 11, "metric": "cosine", "use_index": False}
        exact = table.to_table(["slide_id", "x", "y", "_distance"], nearest=nearest).to_pylist()[1:]
        ours = {(m.slide_id, m.x, m.y) for m in similar.similar_tiles(features, query, top=11)}
        found += sum((row["slide_id"], row["x"], row["y"]) in ours for row in exact)
    return {
        "building the search index, s": index_s,
        "search, median ms": median_ms(lambda q: similar.similar_tiles(features, q), queries),
        "recall@10": found / (10 * QUERIES),
    }


def bag_reads(root: Path, *, tiles: int, patients: int) -> None:
    features = FeatureStore(root / "store").create("bags", Recipe(width=1024, imported={}))
    random, ids = np.random.default_rng(0), [f"p{number}" for number in range(patients)]
    for name in ids:
        vectors = random.standard_normal((tiles, 1024), np.float32)
        write_clam(root / "chunked" / f"{name}.h5", vectors)
        write_contiguous(root / "contiguous" / f"{name}.h5", vectors)
        features.add([(SlideRecord(slide_id=name, patient_id=name), vectors, grid(tiles))])
    features.refresh_indices()

    def read_hdf5(path: Path) -> tuple[np.ndarray, np.ndarray]:
        with h5py.File(path) as file:
            return file["features"][:], file["coords"][:]

    ours = median_ms(features.bag, ids * 3)
    print(f"bag of {tiles:,} × 1,024: {ours:.1f} ms")
    for layout in ("chunked", "contiguous"):
        theirs = median_ms(read_hdf5, [root / layout / f"{name}.h5" for name in ids * 3])
        print(f"  {layout} HDF5: {theirs:.1f} ms, {theirs / ours:.1f}× as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=5000, help="the larger size")
    parser.add_argument("--real", nargs=2, metavar=("STORE", "SET"), help="a set to search")
    arguments = parser.parse_args()
    sizes = (arguments.slides // 10, arguments.slides)
    with tempfile.TemporaryDirectory() as scratch:
        bag_reads(Path(scratch, "small bags"), tiles=2_000, patients=100)
        bag_reads(Path(scratch, "usual bags"), tiles=10_000, patients=40)
        bag_reads(Path(scratch, "large bags"), tiles=50_000, patients=8)
        small, large = (ingest(Path(scratch, str(slides)), slides) for slides in sizes)
    print(f"\n| | {sizes[0]:,} slides | {sizes[1]:,} slides | Ratio |\n|---|---|---|---|")
    for name in small:
        few, many = small[name], large[name]
        print(f"| {name} | {few:,.2f} | {many:,.2f} | {many / few:.2f} |")
    if arguments.real:
        similar.MIN_INDEXED_VALUES = 0
        features = FeatureStore(arguments.real[0]).open(arguments.real[1])
        print(f"{features.table().count_rows():,} real vectors: {search(features)}")


if __name__ == "__main__":
    main()
