"""Files from the Hugging Face hub, and what to do when it won't give them."""

from collections.abc import Sequence
from pathlib import Path

from eigenslide.store.errors import InputError

PREFIX = "hf-hub:"


def download(repository: str, file_name: str) -> Path | None:
    """A file of `OWNER/REPO[@REVISION]` in the hub's cache, or None if it has no such file."""
    from huggingface_hub import errors, hf_hub_download

    hub_id, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(hub_id, file_name, revision=revision or None))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise InputError(
            f"encoder {hub_id!r} is gated; ask for access at https://huggingface.co/{hub_id}, "
            "then set HF_TOKEN on every node or run `hf auth login`, or pass --weights FILE"
        ) from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repository!r} is neither a local encoder nor on the Hugging Face hub; "
            "check the spelling, and set HF_TOKEN if it is private"
        ) from None
    except errors.LocalEntryNotFoundError:
        raise InputError(
            f"encoder {hub_id!r} is not in this machine's cache, and the hub can't be reached; "
            f"run `hf download {hub_id} --local-dir FOLDER` where it can, and pass --weights FOLDER"
        ) from None
    except Exception as error:  # each of the hub's HTTP clients has errors of its own
        raise InputError(
            f"can't download encoder {hub_id!r} ({error}); try again, or pass --weights FILE"
        ) from None


def pinned_source(repository: str, file_names: Sequence[str]) -> str:
    """`hf-hub:OWNER/REPO@COMMIT/FILE` for the first of these files that the repository has."""
    from huggingface_hub import constants, try_to_load_from_cache

    hub_id, _, revision = repository.partition("@")
    if constants.HF_HUB_OFFLINE:
        # Offline, a file that the repository lacks looks like one that was never downloaded.
        file_names = [
            name
            for name in file_names
            if isinstance(try_to_load_from_cache(hub_id, name, revision=revision or None), str)
        ] or file_names
    for name in file_names:
        if path := download(repository, name):
            commit = path.parents[name.count("/")].name
            return f"{PREFIX}{hub_id}@{commit}/{name}"
    raise InputError(
        f"{hub_id!r} holds none of {', '.join(file_names)}; pass its weights as --weights FILE"
    )


def download_source(source: str) -> Path:
    """The file that `pinned_source` named."""
    hub_id, _, rest = source.removeprefix(PREFIX).partition("@")
    commit, _, name = rest.partition("/")
    if path := download(f"{hub_id}@{commit}", name):
        return path
    raise InputError(f"{hub_id!r} no longer holds {name}; pass a copy as --weights FILE")
