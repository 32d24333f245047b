"""Finds a model's files, in a folder or on the hub. It does not import torch."""

import json
from pathlib import Path
from typing import Any

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# The keywords of transformers' `from_pretrained` that it passes to the hub's client.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")


def first_line(error: BaseException) -> str:
    """The start of another library's long message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class ModelFiles:
    """The files of one model. `name` is a folder or a model on the hub."""

    def __init__(
        self, name: str, revision: str | None = None, subfolder: str = "", **hub_options: Any
    ) -> None:
        self.name, self._subfolder = name, subfolder
        self._options = {"revision": revision, **hub_options}

    def find(self, file: str, retry: bool = False) -> Path | None:
        """One of the files, downloaded if need be, or None if the model has no such file.

        If the hub is out of reach, only the cache is searched, unless `retry` says to keep trying.
        """
        name = self.name
        if Path(name).is_dir():
            return path if (path := Path(name, self._within(file))).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        cache_only = self._options.get("local_files_only")
        ask = not (retry or cache_only or self._options.get("force_download"))
        outage = self.hub_outage() if ask else None
        options: dict[str, Any] = self._options | {"local_files_only": bool(cache_only or outage)}
        try:
            return Path(hf_hub_download(name, self._within(file), **options))
        except errors.LocalEntryNotFoundError as error:
            if file != CONFIG:
                return None
            why = "the hub did not serve it. Check the name and the network"
            why = "local_files_only is set" if cache_only else why
            raise FileNotFoundError(
                f"cannot get {name!r}: it is no folder, is not in the cache, and {why}"
                + (f" ({outage})" if outage else "")
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"the model {name!r} is gated: accept its terms on the hub, and run `hf auth login`"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"there is no folder or hub model named {name!r}. "
                "For a private one, log in to the hub"
            ) from error
        except Exception as error:  # the HTTP client's errors share no base with OSError
            raise OSError(f"cannot get {file} of {name!r}: {first_line(error)}") from error

    def hub_outage(self) -> str | None:
        """Why the hub gives no answer at all, if so. Its client would first retry for over 20 s."""
        if Path(self.name).is_dir():
            return None
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self.name, self._within(CONFIG), revision=self._options["revision"])
            get_hf_file_metadata(url, token=self._options.get("token"))
        except (errors.HfHubHTTPError, errors.HFValidationError):
            pass  # the download will meet the same refusal
        except Exception as error:
            return first_line(error)
        return None

    def config(self) -> Path:
        """The config of a folder or of a model on the hub, or else `name` if it is a file."""
        if Path(self.name).is_file():
            return Path(self.name)
        if (path := self.find(CONFIG)) is None:
            raise FileNotFoundError(
                f"{self.name!r} has no {self._within(CONFIG)}, so it is not a transformers model"
            )
        return path

    def weights(self) -> dict[Path, set[str]]:
        """Each safetensors file, with the tensors that an index says it holds."""
        if Path(self.name).is_file():
            raise NotADirectoryError(
                f"{self.name!r} is a file: give the folder that holds the model"
            )
        if single := self.find(SINGLE):
            return {single: set()}
        if (index := self.find(INDEX)) is None:
            hint = "" if Path(self.name).is_dir() else ". If the hub has one, check the network"
            raise FileNotFoundError(
                f"cannot find {self._within(SINGLE)} or {self._within(INDEX)} for {self.name!r}. "
                f"Only safetensors files are read{hint}"
            )
        files = {}
        for file, keys in sorted(_read_index(index).items()):
            # A short outage should not end a download of many files.
            if (path := self.find(file, retry=True)) is None:
                raise FileNotFoundError(f"cannot find {file}, which {index} lists")
            files[path] = keys
        return files

    def _within(self, file: str) -> str:
        return Path(self._subfolder, file).as_posix()


def _read_index(index: Path) -> dict[str, set[str]]:
    """The names of the tensors in each file."""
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
    return listed
