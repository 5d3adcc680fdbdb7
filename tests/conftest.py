import os
from pathlib import Path

# Two test processes share the cores, and idle BLAS threads would spin on them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
from hypothesis import settings

import eigenslide  # noqa: F401 (turns telemetry off before any test imports MLflow)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public test data. Tests that need it skip without it."""
    folder = os.environ.get("EIGENSLIDE_TEST_DATA")
    if not folder:
        pytest.skip("EIGENSLIDE_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["EIGENSLIDE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Ray's workers import the tests' own aggregators.
    paths = [str(Path(__file__).parent / "support"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    for shared in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
        os.environ.pop(shared, None)


@pytest.fixture(scope="session")
def ray_session(private_cache):
    """One embedded Ray for all tests that call verbs in this process."""
    from eigenslide.pipelines.runtime.cluster import connected

    with connected():
        yield


@pytest.fixture
def s3(monkeypatch):
    """The URI of an empty bucket on an S3 server that listens on loopback."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    boto3.Session().client("s3").create_bucket(Bucket=f"bucket-{port}")
    yield f"s3://bucket-{port}"
    server.stop()


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    from eigenslide.pipelines.encoders import write_random_encoder

    return str(write_random_encoder(tmp_path_factory.mktemp("encoders") / "tiny"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture run in one process."""
    for item in items:
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        shared = folder if folder in ("faults", "serving") else item.path.stem
        item.add_marker(pytest.mark.xdist_group(shared))
