"""Finds a model's files, in a folder or on the hub. It does not import torch."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# The keywords of transformers' `from_pretrained` that it passes to the hub's client.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
USE_TRANSFORMERS = "Load it with transformers, and then call shard_module"

_ADAPTER = "adapter_config.json"
_DISTRIBUTED = "shard-?????-model-?????-of-?????.safetensors"
_SUFFIXES = (".safetensors", ".safetensors.index.json")
_LONG_LIST = re.compile(r"((?:[\w-]+, ){5})(?:[\w-]+, ){10,}")


def one_line(error: BaseException) -> str:
    """Another library's message, of which only long lists of names are left out."""
    return _LONG_LIST.sub(r"\1..., ", " ".join(str(error).split()))


def reason(error: BaseException) -> str:
    """An error on one line, with its type if its text alone would mean little."""
    text = one_line(error)
    if isinstance(error, LookupError | ArithmeticError | AssertionError) or not text:
        return f"{type(error).__name__}: {text}".removesuffix(": ")
    return text


class ModelFiles:
    """The files of one model. `name` is a folder or a model on the hub.

    A branch may move while its files download. So all files come from one `commit`, which the
    first look-up settles if it is not yet set. A folder has none.
    """

    def __init__(
        self, name: str, revision: str | None = None, subfolder: str = "", **hub_options: Any
    ) -> None:
        self.name, self.revision, self._subfolder = os.path.expanduser(name), revision, subfolder
        self.commit: str | None = None
        self._options = hub_options
        if cache := hub_options.get("cache_dir"):
            self._options["cache_dir"] = Path(os.path.expanduser(cache))

    def find(self, file: str, retry: bool = False) -> Path | None:
        """One of the files, downloaded if need be, or None if the model has no such file.

        If the hub was out of reach from the start, only the cache is searched, unless `retry` says
        to keep trying.
        """
        name = self.name
        if Path(name).is_dir():
            return path if (path := Path(name, self._within(file))).is_file() else None
        from huggingface_hub import errors, is_offline_mode

        cache_only = self._options.get("local_files_only")
        outage = None if retry or cache_only or self._options.get("force_download") else self.outage
        try:
            return self._download(self._within(file), bool(cache_only or outage))
        except errors.LocalEntryNotFoundError as error:
            if file == CONFIG:
                why = "the hub did not serve it. Check the name and the network"
                why = "local_files_only is set" if cache_only else why
                at = f" at commit {self.commit}" if self.commit else ""
                detail = outage or (error.__cause__ and reason(error.__cause__))
                raise FileNotFoundError(
                    f"cannot get {name!r}{at}: it is no folder, is not in the cache, and {why}"
                    + (f" ({detail})" if detail else "")
                ) from error
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if cache_only or outage or is_offline_mode() or status == 404:
                return None
            # To go on without a file that may exist could give another model.
            raise OSError(
                f"cannot get {file} of {name!r}, or learn that it has none: "
                f"{reason(error.__cause__ or error)}. Try again, or set HF_HUB_OFFLINE=1 to use "
                "only the cache"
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
            raise OSError(f"cannot get {file} of {name!r}: {reason(error)}") from error

    def _download(self, file: str, cache_only: bool) -> Path | None:
        import huggingface_hub as hub

        cache, token = self._options.get("cache_dir"), self._options.get("token")
        if not (self.commit or cache_only or hub.is_offline_mode()):
            with suppress(Exception):  # the download will meet the same refusal
                self.commit = hub.resolve_revision(
                    self.name, revision=self.revision, cache_dir=cache, token=token
                ).resolved
        revision = self.revision
        if self.commit:
            revision = hub.ResolvedRevision(self.commit, revision)
            known = hub.try_to_load_from_cache(self.name, file, cache, self.commit)
            if known is hub._CACHED_NO_EXIST and not self._options.get("force_download"):
                return None
        options: dict[str, Any] = self._options | {"local_files_only": cache_only}
        path = Path(hub.hf_hub_download(self.name, file, revision=revision, **options))
        # The cache has a folder for each commit, which names it even where the hub did not.
        self.commit = path.parents[file.count("/")].name
        return path

    @cached_property
    def outage(self) -> str | None:
        """Why the hub gives no answer at all, if so. Its client would first retry for over 20 s."""
        if Path(self.name).is_dir():
            return None
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self.name, self._within(CONFIG), revision=self.commit or self.revision)
            get_hf_file_metadata(url, token=self._options.get("token"))
        except (errors.HfHubHTTPError, errors.HFValidationError):
            pass  # the download will meet the same refusal
        except Exception as error:
            return reason(error)
        return None

    def config(self) -> Path:
        """The config of a folder or of a model on the hub, or else `name` if it is a file."""
        if Path(self.name).is_file():
            return Path(self.name)
        if (path := self.find(CONFIG)) is None:
            self._refuse_adapter()
            raise FileNotFoundError(
                f"{self.name!r} has no {self._within(CONFIG)}, so it is not a transformers model"
            )
        return path

    def weights(self, named: str | None = None, extra: Iterable[str] = ()) -> dict[Path, set[str]]:
        """Each safetensors file, with the tensors that an index says it holds.

        A config may have `named` the file or index to read, and may have `extra` files beside it.
        """
        files = {}
        path = self.main_weights(named)
        if path.suffix != ".json":
            files[path] = set[str]()
        else:
            for file, keys in sorted(_read_index(path).items()):
                # A short outage should not end a download of many files.
                if (found := self.find(file, retry=True)) is None:
                    raise FileNotFoundError(f"cannot find {file}, which {path} lists")
                files[found] = keys
        for found in filter(None, map(self.find, extra)):
            files.setdefault(found, set())
        return files

    def main_weights(self, named: str | None) -> Path:
        """The safetensors file or index that transformers would load, if it loads no more."""
        if Path(self.name).is_file():
            raise NotADirectoryError(
                f"{self.name!r} is a file: give the folder that holds the model"
            )
        self._refuse_adapter()
        if shard := min(Path(self.name, self._subfolder).glob(_DISTRIBUTED), default=None):
            raise ValueError(
                f"{shard} belongs to a distributed checkpoint, which transformers would load and "
                f"which is not read here. {USE_TRANSFORMERS}"
            )
        names = [SINGLE, INDEX] if named is None else [named]
        if not str(names[0]).endswith(_SUFFIXES) or _is_outside(names[0]):
            raise ValueError(
                f"the config of {self.name!r} has {named!r} as its transformers_weights, which "
                "must be a safetensors file or index inside the model's folder"
            )
        if (path := next(filter(None, map(self.find, names)), None)) is None:
            hint = "" if Path(self.name).is_dir() else ". If the hub has one, check the network"
            raise FileNotFoundError(
                f"cannot find {' or '.join(map(self._within, names))} for {self.name!r}. "
                f"Only safetensors files are read{hint}"
            )
        return path

    def _refuse_adapter(self) -> None:
        if self.find(_ADAPTER):
            raise ValueError(
                f"{self.name!r} has an adapter ({self._within(_ADAPTER)}), which is not loaded "
                "here, so the model would be the base one. Load it with peft and call "
                "merge_and_unload(). Then call shard_module, or save_pretrained to a new folder. "
                "For the base model alone, use a folder without the adapter's files"
            )

    def _within(self, file: str) -> str:
        return Path(self._subfolder, file).as_posix()


def read_settings(path: Path) -> dict[str, Any]:
    """What a config file holds."""
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot use {path}, which is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"cannot use {path}: a config is a JSON object of settings, in braces")
    return settings


def read_dtype(index: Path) -> str | None:
    """The dtype that an index gives its model, if any."""
    metadata = read_settings(index).get("metadata") if index.suffix == ".json" else None
    return metadata.get("dtype") if isinstance(metadata, dict) else None


def _is_outside(file: str) -> bool:
    """Whether a name leads out of the folder."""
    return Path(file).is_absolute() or ".." in Path(file).parts


def _read_index(index: Path) -> dict[str, set[str]]:
    """The names of the tensors in each file."""
    listed: dict[str, set[str]] = {}
    try:
        for key, file in json.loads(index.read_bytes())["weight_map"].items():
            if _is_outside(file):
                raise ValueError(f"{file!r} is outside its folder")
            listed.setdefault(file, set()).add(key)
        if not listed:
            raise ValueError("it lists no tensor")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not an index of weights: {error!r}") from error
    return listed
