import os
import re
import subprocess
import sys

import pytest
from servers import S3Server

from eigenslide.core.errors import InputError
from eigenslide.core.locations import filesystem


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def test_lance_and_pyarrow_sign_with_the_profiles_keys_and_region(tmp_path, monkeypatch):
    from moto.server import DomainDispatcherApplication

    s3, signatures, serve = S3Server(tmp_path), set(), DomainDispatcherApplication.__call__

    def witness(application, request, respond):
        signed = re.search(r"Credential=(\w+)/\d+/([\w-]+)", request["HTTP_AUTHORIZATION"])
        signatures.add((request["HTTP_USER_AGENT"].startswith("aws-sdk-cpp"), *signed.groups()))
        return serve(application, request, respond)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", witness)
    program = (
        "from eigenslide.store import FeatureStore, Recipe\n"
        f"FeatureStore({s3.uri!r}).create('set', Recipe(width=2, imported={{'from': 'test'}}))"
    )
    try:
        subprocess.run([sys.executable, "-c", program], env=os.environ | s3.env, check=True)
    finally:
        s3.stop()
    assert signatures == {(by_pyarrow, "test", "eu-north-1") for by_pyarrow in (True, False)}


def test_a_profile_that_doesnt_exist_is_refused(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_PROFILE", "misspelt")
    with pytest.raises(InputError, match="misspelt"):
        filesystem("s3://bucket")
