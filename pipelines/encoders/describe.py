"""Which network a name means, read from the catalogue, timm's registry or a config.json."""

import difflib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
from safetensors import SafetensorError, safe_open

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.locations import read_file
from eigenslide.pipelines.encoders.records import Blueprint, EncoderRecord, catalogue, find_record
from eigenslide.pipelines.encoders.weights import (
    HUB_PREFIX,
    WEIGHTS_FILE_NAMES,
    fetch_weights,
    file_info,
    hub_file,
    locate_weights,
    pinned_source,
)

Config = dict[str, Any]
ReadConfig = Callable[[str], Config | None]


def describe(name: str, *, location: str | None, source: str | None) -> tuple[Blueprint, str]:
    """The network's blueprint, and the source of its weights: `source`, unless that is None."""
    try:
        if location:
            return _of_location(location), source or locate_weights(location)
        if record := find_record(name):
            return _of_record(record, name, source)
        if "/" in name:
            repository = name.removeprefix(HUB_PREFIX)
            blueprint = _of_config(repository, partial(_config_for, repository, source))
            return blueprint, source or pinned_source(repository, WEIGHTS_FILE_NAMES)
        return _of_timm_name(name, source)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the configuration of encoder {name!r} is neither timm's nor transformers' "
            f"({type(error).__name__}: {error}); pass `--encoder ARCH --weights FILE`"
        ) from None


def _of_record(record: EncoderRecord, name: str, source: str | None) -> tuple[Blueprint, str]:
    repository = record.hub_id + "".join(name.partition("@")[1:])
    if record.library == "transformers":
        from eigenslide.pipelines.encoders.transformers_models import options_of

        config = _config_for(repository, source, "config.json") or {}
        record = record.model_copy(update={"options": options_of(config)})
    return record, source or pinned_source(repository, WEIGHTS_FILE_NAMES)


def _of_timm_name(name: str, source: str | None) -> tuple[Blueprint, str]:
    if source:
        return _timm_blueprint({"architecture": name}), source
    known = _registered(name)
    blueprint = _timm_blueprint({"architecture": name, "pretrained_cfg": known})
    if not known.get("hf_hub_id"):
        raise InputError(f"timm has no weights on the hub for {name!r}; pass --weights FILE")
    file_names = WEIGHTS_FILE_NAMES
    if own := known.get("hf_hub_filename"):
        safe = own.replace("pytorch_model", "model").rpartition(".")[0] + ".safetensors"
        file_names = (safe, own)
    return blueprint, pinned_source(known["hf_hub_id"], file_names)


def _refuse_ambiguous_input(architecture: str) -> None:
    """Weights don't say how tiles were normalised for them, and a wrong guess raises no error."""
    tags = timm.list_pretrained(f"{architecture}.*")
    ways = {(known["mean"], known["std"]): tag for tag in tags if (known := _registered(tag))}
    if len(ways) > 1:
        choices = "; ".join(f"{tag} has mean {mean}" for (mean, _), tag in ways.items())
        raise InputError(
            f"weights for {architecture!r} differ in how tiles are normalised; pass as --encoder "
            f"the tag that matches yours ({choices}), or a folder with a config.json"
        )


def _of_location(location: str) -> Blueprint:
    is_file = file_info(location).is_file
    folder = location.rpartition("/")[0] if is_file else location
    inner = _config_in_metadata(location) if is_file else None
    if inner:
        return _timm_blueprint(inner)
    return _of_config(location, partial(_stored_config, folder))


def _of_config(name: str, read: ReadConfig) -> Blueprint:
    config = read("config.json")
    if config is None:
        raise InputError(
            f"no config.json says what network {name!r} is; pass `--encoder ARCH --weights FILE`, "
            "where ARCH is a catalogue or timm name"
        )
    if "architecture" in config:
        return _timm_blueprint(config)
    from eigenslide.pipelines.encoders.transformers_models import blueprint_of

    return blueprint_of(name, config, read("preprocessor_config.json"))


def _timm_blueprint(config: Config) -> Blueprint:
    """Read timm's config.json. What it leaves out is as in timm's registry."""
    name = config["architecture"]
    stated = config.get("pretrained_cfg", config)
    known = _registered(name) | stated
    if "mean" not in stated and "." not in name:
        _refuse_ambiguous_input(name)
    options = {k: v for k, v in (config.get("model_args") or {}).items() if k != "num_classes"}
    side = options.get("img_size") or known["input_size"][1:]
    height_px, width_px = (side, side) if isinstance(side, int) else side
    if height_px != width_px:
        raise InputError(f"{name!r} takes {height_px} × {width_px} px; choose one for square tiles")
    return Blueprint(
        architecture=name.partition(".")[0],
        options=options,
        input_px=height_px,
        mean=known["mean"],
        std=known["std"],
    )


def _registered(name: str) -> Config:
    try:
        known = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known architecture with an unknown tag
        known = None
    if known is None:
        names = [record.name for record in catalogue()] + timm.list_pretrained()
        close = difflib.get_close_matches(name, names + timm.list_models())
        raise InputError(
            f"there is no encoder {name!r}; "
            + (f"did you mean {some_of(close)}? " if close else "")
            + "`eigenslide encoders` lists the catalogue; timm names, hub ids and paths work too"
        )
    return dict(known.to_dict())


def _config_in_metadata(source: str) -> Config | None:
    try:
        with safe_open(fetch_weights(source), "numpy") as file:
            metadata = file.metadata() or {}
    except SafetensorError:
        return None
    config = json.loads(metadata["config"]) if "config" in metadata else metadata
    return config if "architecture" in config else None


def _stored_config(folder: str, file_name: str) -> Config | None:
    uri = f"{folder}/{file_name}"
    return dict(json.loads(read_file(uri) or b"")) if file_info(uri).is_file else None


def _config_for(repository: str, source: str | None, file_name: str) -> Config | None:
    """A hub encoder's file: the copy beside the user's weights, or else the hub's."""
    if source and (beside := _stored_config(source.rpartition("/")[0], file_name)):
        return beside
    path = hub_file(repository, file_name)
    return dict(json.loads(path.read_bytes())) if path else None
