"""Finds a model's files, in a folder or on the hub. It does not import torch."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
# The keywords of transformers' `from_pretrained` that it passes to the hub's client.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
USE_TRANSFORMERS = "Load it with transformers, and then call shard_module"
NO_GGUF = (
    "GGUF files hold quantized blocks, which cannot be split. Load the model with transformers' "
    "from_pretrained(name, gguf_file=...), which dequantizes it, and then call shard_module"
)

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_DISTRIBUTED = "shard-?????-model-?????-of-?????.safetensors"
_SUFFIXES = (".safetensors", ".safetensors.index.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_LONG_LIST = re.compile(r"((?:[\w-]+, ){5})(?:[\w-]+, ){10,}")


def reason(error: BaseException) -> str:
    """An error on one line, with long lists cut short, and its type if its text says little."""
    text = _LONG_LIST.sub(r"\1..., ", " ".join(str(error).split()))
    if isinstance(error, LookupError | ArithmeticError | AssertionError) or not text:
        return f"{type(error).__name__}: {text}".removesuffix(": ")
    return text


class ModelFiles:
    """The files of one model. `name` is a folder or a model on the hub.

    A branch may move while its files download. So all files come from one `commit`, for which the
    hub is asked once. A folder has none.
    """

    def __init__(
        self, name: str, revision: str | None = None, subfolder: str = "", **hub_options: Any
    ) -> None:
        self.name, self.revision, self._subfolder = os.path.expanduser(name), revision, subfolder
        self.commit: str | None = None
        self._asked = False
        self._options = hub_options
        if cache := hub_options.get("cache_dir"):
            self._options["cache_dir"] = Path(os.path.expanduser(cache))

    def elsewhere(self, name: str, revision: str | None, subfolder: str = "") -> "ModelFiles":
        """The files of another model, which are fetched with the same options."""
        return ModelFiles(name, revision, subfolder, **self._options)

    def pin(self) -> None:
        """Find `commit` now, by fetching a file, since some mirrors name it in no other way."""
        if not Path(self.name).is_file() and not self.find(CONFIG):
            self.find(ADAPTER)

    def adopt(self, commit: str | None) -> None:
        """Use the commit that another rank got from the hub."""
        self.commit, self._asked = commit, True

    def find(self, file: str, retry: bool = False) -> Path | None:
        """One of the files, downloaded if need be, or None if the model has no such file.

        If the hub was out of reach from the start, only the cache is searched, unless `retry` says
        to keep trying.
        """
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, self._within(file))).is_file() else None
        import huggingface_hub as hub

        self._ask_for_commit()
        forced, cache_only = (self._options.get(k) for k in ("force_download", "local_files_only"))
        if self.commit and not forced:
            cache = self._options.get("cache_dir")
            if known := hub.try_to_load_from_cache(
                self.name, self._within(file), cache, self.commit
            ):
                return None if known is hub._CACHED_NO_EXIST else Path(known)
        cache_only = bool(cache_only or (not forced and self.outage and not retry))
        try:
            return self._download(self._within(file), cache_only)
        except Exception as error:  # the HTTP client's errors share no base with OSError
            if failure := self._failure(file, error, cache_only or hub.is_offline_mode()):
                raise failure from error
            return None

    def _ask_for_commit(self) -> None:
        import huggingface_hub as hub

        if self.commit or self._asked:
            return
        self._asked = True
        with suppress(Exception):  # the first download will meet the same refusal
            self.commit = hub.resolve_revision(
                self.name,
                revision=self.revision,
                cache_dir=self._options.get("cache_dir"),
                token=self._options.get("token"),
                local_files_only=self._options.get("local_files_only") or hub.is_offline_mode(),
            ).resolved

    def _download(self, file: str, cache_only: bool) -> Path:
        import huggingface_hub as hub

        revision = (
            hub.ResolvedRevision(self.commit, self.revision) if self.commit else self.revision
        )
        options: dict[str, Any] = self._options | {"local_files_only": cache_only}
        path = Path(hub.hf_hub_download(self.name, file, revision=revision, **options))
        # The cache has a folder for each commit, which names it even where the hub did not.
        self.commit = path.parents[file.count("/")].name
        return path

    def _failure(self, file: str, error: BaseException, cache_only: bool) -> OSError | None:
        """What to raise for a download that failed, or None if the model just has no such file."""
        from huggingface_hub import errors

        name, uncached = self.name, isinstance(error, errors.LocalEntryNotFoundError)
        if not hasattr(error, "response"):  # the client may have wrapped the hub's answer
            error = error.__cause__ or error
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return PermissionError(
                f"the model {name!r} is gated: accept its terms on the hub, and run `hf auth login`"
            )
        # The hub gives one answer for a model that is private and one that does not exist.
        unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        if unknown and not self.commit:
            return FileNotFoundError(
                f"there is no folder or hub model named {name!r}, or none that you may see"
                + (f" (the hub answered {status})" if status else "")
                + ". For a private one, log in to the hub or pass token="
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return OSError(f"{name!r} has no branch, tag or commit {self.revision!r}")
        if (status == 404 and not unknown) or (uncached and cache_only):
            return None
        # To go on without a file that may exist could give another model.
        refused = status in (401, 403) or unknown
        return (PermissionError if refused else OSError)(
            f"cannot get {file} of {name!r}, or learn that it has none: "
            + (f"the hub answered {status}. " if status else "")
            + f"{reason(error).rstrip('.')}. {'Check your token' if refused else 'Try again'}, "
            "or set HF_HUB_OFFLINE=1 to use only the cache"
        )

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
        self._refuse_gguf(self.name)
        if Path(self.name).is_file():
            return Path(self.name)
        if (path := self.find(CONFIG)) is None:
            text = f"{self.name!r} has no {self._within(CONFIG)}, so it is not a transformers model"
            raise self._missing(self._within(CONFIG), text)
        return path

    def adapter(self) -> dict[str, Any] | None:
        """The settings of the PEFT adapter among these files, if there is one."""
        path = None if Path(self.name).is_file() else self.find(ADAPTER)
        return None if path is None else read_settings(path)

    def base(self) -> "ModelFiles":
        """The files of the model itself, which an adapter names unless they share a folder."""
        adapter = self.adapter()
        if adapter is None or (Path(self.name).is_dir() and self.find(CONFIG)):
            return self
        name = adapter.get("base_model_name_or_path")
        is_path = isinstance(name, str) and not _HUB_NAME.fullmatch(name)
        if not isinstance(name, str) or (is_path and not os.path.isdir(os.path.expanduser(name))):
            raise ValueError(
                f"the adapter in {self.name!r} has {name!r} as its model, which is no folder or "
                f"name on the hub. Set base_model_name_or_path in its {ADAPTER}, or load the model "
                "and then call its load_adapter"
            )
        return self.elsewhere(name, adapter.get("revision"))

    def adapter_weights(self) -> Path:
        """The file that holds the adapter's weights."""
        return self._first_of(_ADAPTER_WEIGHTS)

    def weights(self, main: Path | None = None, extra: Iterable[str] = ()) -> dict[Path, set[str]]:
        """Each file of weights, with the tensors that an index says it holds.

        `main` is what `main_weights` gave. A config may have `extra` files beside it.
        """
        files = {}
        path = main or self.main_weights()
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

    def main_weights(
        self,
        named: str | None = None,
        variant: str | None = None,
        use_safetensors: bool | None = None,
    ) -> Path:
        """The file or index that transformers would load. A config may have `named` it."""
        self._refuse_gguf(self.name)
        if Path(self.name).is_file():
            raise NotADirectoryError(
                f"{self.name!r} is a file: give the folder that holds the model"
            )
        if shard := min(Path(self.name, self._subfolder).glob(_DISTRIBUTED), default=None):
            raise ValueError(
                f"{shard} belongs to a distributed checkpoint, which transformers would load and "
                f"which is not read here. {USE_TRANSFORMERS}"
            )
        if named is not None:
            if not str(named).endswith(_SUFFIXES) or _is_outside(named):
                raise ValueError(
                    f"the config of {self.name!r} has {named!r} as its transformers_weights, which "
                    "must be a safetensors file or index inside the model's folder"
                )
            return self._first_of([named], ", which its config names")
        names = [] if use_safetensors is False else [SINGLE, INDEX]
        names += [] if use_safetensors else _PICKLES
        if variant is not None:
            names = [f".{variant}.".join(name.rsplit(".", 1)) for name in names]
        given = {"variant": variant, "use_safetensors": use_safetensors}
        limits = " and ".join(f"{key}={x!r}" for key, x in given.items() if x is not None)
        return self._first_of(names, limits and f", given {limits}")

    def _first_of(self, names: Sequence[str], hint: str = "") -> Path:
        if (path := next(filter(None, map(self.find, names)), None)) is None:
            files = " or ".join(map(self._within, names))
            raise self._missing(files, f"cannot find {files} for {self.name!r}{hint}")
        return path

    def _missing(self, files: str, text: str) -> FileNotFoundError:
        """The error for files that were not found. `text` is for when they do not exist."""
        cache_only = self._options.get("local_files_only")
        if Path(self.name).is_dir():
            for file in sorted(Path(self.name, self._subfolder).glob("*.gguf")):
                self._refuse_gguf(str(file))
        elif cache_only or self.outage or not self.commit:
            at = f" at commit {self.commit}" if self.commit else ""
            why = "local_files_only is set"
            if not cache_only:
                why = "the hub did not serve it. Check the name and the network"
                why += f" ({self.outage})" if self.outage else ""
            text = (
                f"cannot get {files} of {self.name!r}{at}: it is no folder, is not in the cache, "
                f"and {why}"
            )
        elif "gguf" in self.name.lower():
            text += f". {NO_GGUF}"
        return FileNotFoundError(text)

    @staticmethod
    def _refuse_gguf(file: str) -> None:
        if file.lower().endswith(".gguf") and not Path(file).is_dir():
            raise ValueError(f"cannot load {file!r}: {NO_GGUF}")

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


@contextmanager
def in_plain_utf8(settings: dict[str, Any], name: str) -> Iterator[Path]:
    """A temporary config file. transformers and PEFT do not read all that editors write."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_text(json.dumps(settings))
        yield path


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
