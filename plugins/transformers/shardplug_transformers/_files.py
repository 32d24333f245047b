"""Finds a model's files, in a folder or on the hub. It does not import torch."""

import json
from pathlib import Path

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


def first_line(error: BaseException) -> str:
    """The start of another library's long message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def find(name: str, file: str, revision: str | None = None, retry: bool = False) -> Path | None:
    """One of a model's files, downloaded if need be, or None if the model has no such file.

    If the hub is out of reach, only the cache is searched, unless `retry` says to keep trying.
    """
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    outage = None if retry else hub_outage(name, revision)
    try:
        return Path(hf_hub_download(name, file, revision=revision, local_files_only=bool(outage)))
    except errors.LocalEntryNotFoundError as error:
        if file != CONFIG:
            return None
        raise FileNotFoundError(
            f"cannot get {name!r}: it is no folder, is not in the cache, and the hub did not serve "
            f"it. Check the name and the network{f' ({outage})' if outage else ''}"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"the model {name!r} is gated: accept its terms on the hub, and run `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FileNotFoundError(
            f"there is no folder or hub model named {name!r}. For a private one, log in to the hub"
        ) from error
    except Exception as error:  # the HTTP client's errors share no base with OSError
        raise OSError(f"cannot get {file} of {name!r}: {first_line(error)}") from error


def hub_outage(name: str, revision: str | None) -> str | None:
    """Why the hub gives no answer at all, if so. Its client would first retry for over 20 s."""
    if Path(name).is_dir():
        return None
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, CONFIG, revision=revision))
    except (errors.HfHubHTTPError, errors.HFValidationError):
        pass  # the download will meet the same refusal
    except Exception as error:
        return first_line(error)
    return None


def config_file(name: str, revision: str | None = None) -> Path:
    """The config of a folder or of a model on the hub, or else `name` itself if it is a file."""
    if Path(name).is_file():
        return Path(name)
    if (path := find(name, CONFIG, revision)) is None:
        raise FileNotFoundError(f"{name!r} has no {CONFIG}, so it is not a transformers model")
    return path


def weight_files(name: str, revision: str | None = None) -> dict[Path, set[str]]:
    """Each safetensors file, with the tensors that an index says it holds."""
    if Path(name).is_file():
        raise NotADirectoryError(f"{name!r} is a file: give the folder that holds the model")
    if single := find(name, SINGLE, revision):
        return {single: set()}
    if (index := find(name, INDEX, revision)) is None:
        hint = "" if Path(name).is_dir() else ". If the hub has one, check the network"
        raise FileNotFoundError(
            f"cannot find {SINGLE} or {INDEX} for {name!r}. Only safetensors files are read{hint}"
        )
    listed: dict[str, set[str]] = {}
    try:
        for key, file in json.loads(index.read_bytes())["weight_map"].items():
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise ValueError(f"{file!r} is outside its folder")
            listed.setdefault(file, set()).add(key)
        if not listed:
            raise ValueError("it lists no tensor")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not an index of weights: {error!r}") from error
    files = {}
    for file, keys in sorted(listed.items()):
        # A short outage should not end a download of many files.
        if (path := find(name, file, revision, retry=True)) is None:
            raise FileNotFoundError(f"cannot find {file}, which {index} lists")
        files[path] = keys
    return files
