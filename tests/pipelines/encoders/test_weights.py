import hashlib
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save

from eigenslide.core.errors import InputError
from eigenslide.pipelines.encoders import encoder_for, resolve_encoder
from eigenslide.pipelines.encoders.build import build_network
from eigenslide.pipelines.encoders.fidelity import probe_tiles
from eigenslide.pipelines.encoders.weights import cached_folder, cached_text

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback that serves the files put in this dict, by (repository, name)."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            body = files.get((repository, rest.partition("/")[2]), b"")
            if repository == "MahmoodLab/UNI":
                status, error = 401, "GatedRepo"
            elif all(repository != known for known, _ in files):
                status, error = 404, "RepoNotFound"
            else:
                status, error = (200, "") if body else (404, "EntryNotFound")
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("EIGENSLIDE_CACHE", str(tmp_path / "cache"))
        yield files
        server.shutdown()


def test_a_timm_name_gives_what_timm_gives(hub):
    name = "test_resnet.r160_in1k"
    hub[f"timm/{name}", "model.safetensors"] = save(timm.create_model(name).state_dict())
    encoding = resolve_encoder(name).encoding
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    pixels = torch.from_numpy(probe_tiles(encoding.input_px, count=2))
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = model(((pixels / 255 - mean) / std).permute(0, 3, 1, 2))
    assert encoding.input_px == 160
    torch.testing.assert_close(build_network(encoding)(pixels), expected)


def test_a_hub_encoder_is_pinned_and_fetched_again_elsewhere(
    hub, cnn_folder, tmp_path, monkeypatch
):
    hub.update({("lab/tiny", file.name): file.read_bytes() for file in cnn_folder.iterdir()})
    spec = resolve_encoder("hf-hub:lab/tiny")
    assert spec.encoding.source == f"hf-hub:lab/tiny@{COMMIT}/model.safetensors"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other-hub"))
    monkeypatch.setenv("EIGENSLIDE_CACHE", str(tmp_path / "other-cache"))
    assert encoder_for(spec.encoding) == spec


@pytest.mark.parametrize(
    ("name", "message"),
    [("uni", "gated; ask for access.*HF_TOKEN"), ("lab/absent", "check the spelling")],
)
def test_a_refusal_says_what_to_do(hub, name, message):
    with pytest.raises(InputError, match=message):
        resolve_encoder(name)


def test_offline_the_advice_on_a_cache_miss_works(hub, cnn_folder, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"hf download lab/tiny.*--weights FOLDER"):
        resolve_encoder("lab/tiny")
    assert resolve_encoder("lab/tiny", weights=str(cnn_folder)).width == 64


DIES_HALFWAY = """
import os
from eigenslide.pipelines.encoders.weights import cached_folder
cached_folder("test", "killed", lambda folder: ((folder / "half").touch(), os._exit(9)))
"""


def test_callers_at_once_make_it_once():
    calls = []

    def compute():
        calls.append(1)
        time.sleep(0.1)
        return "made"

    with ThreadPoolExecutor(4) as pool:
        answers = set(pool.map(lambda _: cached_text("test", "shared", compute), range(4)))
    assert (answers, calls) == ({"made"}, [1])


def test_a_killed_maker_leaves_nothing_that_is_used():
    assert subprocess.run([sys.executable, "-c", DIES_HALFWAY]).returncode == 9
    folder = cached_folder("test", "killed", lambda folder: (folder / "whole").touch())
    assert [file.name for file in folder.iterdir()] == ["whole"]
