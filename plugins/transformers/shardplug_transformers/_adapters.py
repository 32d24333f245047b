"""A PEFT adapter among the files that `from_pretrained` was given."""

import importlib.util
import warnings
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from shardplug_transformers import _build, _names
from shardplug_transformers._files import ADAPTER, ModelFiles, in_plain_utf8

_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def find(files: ModelFiles) -> "Adapter | None":
    """The adapter in these files, with its weights downloaded, or None if they hold none."""
    if (settings := files.adapter()) is None:
        return None
    if importlib.util.find_spec("peft") is None:
        raise ValueError(
            f"{files.name!r} has an adapter, and loading it needs peft: pip install peft. For the "
            "base model alone, use a folder without the adapter's files"
        )
    import peft

    try:
        with in_plain_utf8(settings, ADAPTER) as plain:
            config = peft.PeftConfig.from_pretrained(str(plain.parent))
        peft.PeftType(config.peft_type)  # raises if the file has none
    except Exception as error:  # a config's own validation raises what it likes
        text = _build.explain(error, settings)
        raise ValueError(f"cannot use the {ADAPTER} of {files.name!r}: {text}") from error
    return Adapter(config, settings, files.adapter_weights())


class Adapter:
    """A saved adapter. As in transformers, it is loaded into the model, which keeps its class."""

    def __init__(self, config: Any, settings: dict[str, Any], weights: Path) -> None:
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise ValueError(
                f"{weights.parent} has an adapter of type {settings['peft_type']}, which works "
                "only inside a PeftModel. Load its base model, and pass that to "
                "peft.PeftModel.from_pretrained"
            )
        self._config, self._weights = config, weights
        self.facts = settings | {"base_model_name_or_path": None}
        """Its settings, for the ranks to compare. The model's path may differ between them."""

    @property
    def model_class(self) -> Any:
        """The class of model that it was made for, if it says."""
        own = (self._config.auto_mapping or {}).get("base_model_class")
        return getattr(transformers, _TASKS.get(self._config.task_type, own) or "", None)

    def saves(self, path: str) -> bool:
        """Whether it has its own copy of a parameter of the model, such as a new head."""
        names = getattr(self._config, "modules_to_save", None) or ()
        return any(f"{name}." in path for name in names)

    def load(self, model: Any, name: str) -> None:
        """Add it to a model. transformers would only log that tensors are missing or unused."""
        path = self._weights
        # PEFT stores DoRA's magnitudes under a shorter name, by which transformers would miss them.
        state = {
            key + ".weight" * key.endswith("lora_magnitude_vector"): x.read()
            for key, x in _names.stored_tensors({path: set()}).items()
        }
        _fit_vocabulary(model, state)
        # Every rank would show a progress bar of its own.
        hook = transformers.logging.set_tqdm_hook(
            lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
        )
        try:
            info = model.load_adapter(None, name, self._config, state)
        except Exception as error:
            raise ValueError(
                f"cannot load {path} into {type(model).__name__} as its {ADAPTER} says: "
                + _build.explain(error, self.facts)
            ) from error
        finally:
            transformers.logging.set_tqdm_hook(hook)
        if info.missing_keys:
            raise ValueError(
                f"{path} lacks {min(info.missing_keys)!r}, so it is not an adapter of this "
                f"{type(model).__name__}. Pass the model_class that it was trained with"
            )
        if info.unexpected_keys:
            text = f"{path} has {min(info.unexpected_keys)!r}, which {type(model).__name__} lacks"
            warnings.warn(text, stacklevel=3)


def _fit_vocabulary(model: Any, state: dict[str, Tensor]) -> None:
    """Resize the model as it was for training, after which PEFT saves the whole embedding."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return
    path = next((path for path, each in model.named_modules() if each is table), None)
    for name in ("weight", "base_layer.weight") if isinstance(table, nn.Embedding) else ():
        saved = state.get(f"base_model.model.{path}.{name}")
        if saved is not None and len(saved) != table.num_embeddings:
            model.resize_token_embeddings(len(saved), mean_resizing=False)
