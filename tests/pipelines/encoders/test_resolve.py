import hashlib
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from pyarrow import fs
from safetensors.torch import load_file, save_file

from eigenslide.core.errors import InputError
from eigenslide.core.locations import filesystem
from eigenslide.pipelines.encoders import encoder_for, resolve_encoder, write_random_encoder


def test_a_local_folder_resolves_to_a_small_value(cnn_folder):
    spec = resolve_encoder(str(cnn_folder))
    weights = (cnn_folder / "model.safetensors").read_bytes()
    assert spec.encoding.weights_sha256 == hashlib.sha256(weights).hexdigest()
    assert (spec.width, spec.encoding.input_px) == (64, 224)
    assert pickle.loads(pickle.dumps(spec)) == spec


def test_the_same_weights_are_one_encoder_wherever_they_lie(cnn_folder, tmp_path):
    alone = tmp_path / "alone.safetensors"
    shutil.copy(cnn_folder / "model.safetensors", alone)
    names = [cnn_folder, cnn_folder / "model.safetensors", write_random_encoder(tmp_path / "again")]
    specs = [resolve_encoder(str(name)) for name in names]
    specs.append(resolve_encoder(str(cnn_folder), weights=str(alone)))
    assert all(spec.encoding.identity() == specs[0].encoding.identity() for spec in specs)


def test_changed_weights_are_noticed_despite_the_same_size_and_time(tmp_path):
    file = write_random_encoder(tmp_path) / "model.safetensors"
    first, before = resolve_encoder(str(tmp_path)), file.stat()
    write_random_encoder(tmp_path, seed=1)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resolve_encoder(str(tmp_path)).encoding.weights_sha256 != first.encoding.weights_sha256


def test_a_bare_file_needs_its_architecture(cnn_folder, tmp_path):
    file, state = tmp_path / "w.safetensors", load_file(cnn_folder / "model.safetensors")
    save_file(state, file)
    with pytest.raises(InputError, match="--encoder ARCH --weights FILE"):
        resolve_encoder(str(file))
    save_file(state, file, {"config": (cnn_folder / "config.json").read_text()})
    assert resolve_encoder(str(file)).width == 64


def test_a_recipe_finds_its_encoder_from_anywhere(cnn_folder, tmp_path, monkeypatch):
    shutil.copytree(cnn_folder, tmp_path / "old")
    monkeypatch.chdir(tmp_path)
    spec = resolve_encoder("old")
    monkeypatch.chdir("/")
    monkeypatch.setenv("EIGENSLIDE_CACHE", str(tmp_path / "second-machine"))
    assert encoder_for(spec.encoding) == spec

    (tmp_path / "old").rename(tmp_path / "new")
    assert encoder_for(spec.encoding) == spec
    monkeypatch.setenv("EIGENSLIDE_CACHE", str(tmp_path / "third-machine"))
    with pytest.raises(InputError, match="pass --weights"):
        encoder_for(spec.encoding)
    moved = encoder_for(spec.encoding, weights=str(tmp_path / "new"))
    assert moved.encoding.identity() == spec.encoding.identity()
    with pytest.raises(InputError, match="other weights"):
        encoder_for(spec.encoding, weights=str(write_random_encoder(tmp_path / "other", seed=1)))


def test_weights_on_s3_are_fetched_once(cnn_folder, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("EIGENSLIDE_CACHE", str(tmp_path))
    system, path = filesystem(f"{s3}/encoder")
    fs.copy_files(str(cnn_folder), path, destination_filesystem=system)
    spec = resolve_encoder(f"{s3}/encoder")
    system.delete_dir(path)
    assert encoder_for(spec.encoding) == spec
    assert spec.encoding.identity() == resolve_encoder(str(cnn_folder)).encoding.identity()


@pytest.mark.parametrize("change", [{"depth": 1}, {"depth": 3}, {"init_values": None}])
def test_weights_of_another_architecture_are_refused(save_timm, change):
    _, folder = save_timm()
    config = json.loads((folder / "config.json").read_text())
    config["model_args"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="don't fit"):
        resolve_encoder(str(folder))


def test_a_checkpoint_is_read_but_never_unpickled(cnn_folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    state = {f"module.{k}": v for k, v in load_file(cnn_folder / "model.safetensors").items()}
    torch.save({"state_dict": state}, tmp_path / "good.pth")
    torch.save({"state_dict": state, "trap": Trap()}, tmp_path / "bad.pth")
    assert resolve_encoder(str(cnn_folder), weights=str(tmp_path / "good.pth")).width == 64
    with pytest.raises(InputError, match="unpickled"):
        resolve_encoder(str(cnn_folder), weights=str(tmp_path / "bad.pth"))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("content", [b"", b"[1]", b'{"architecture": 3}', b"\xff" * 64])
def test_damaged_files_are_refused(cnn_folder, tmp_path, name, content):
    folder = shutil.copytree(cnn_folder, tmp_path / "damaged")
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        resolve_encoder(str(folder))


@pytest.mark.parametrize(
    ("name", "pooling", "message"),
    [
        ("virchov2", None, "did you mean 'virchow2'"),
        ("resnet18.no_such_tag", None, "no encoder"),
        ("", None, "no encoder"),
        ("./missing", None, "no weights at"),
        ("uni", "median", "no pooling 'median'"),
    ],
)
def test_a_wrong_name_says_what_to_do(name, pooling, message):
    with pytest.raises(InputError, match=message):
        resolve_encoder(name, pooling=pooling)


def test_normalisation_is_never_guessed(cnn_folder):
    with pytest.raises(InputError, match="how tiles are normalised"):
        resolve_encoder("vit_small_patch16_224", weights=str(cnn_folder))
