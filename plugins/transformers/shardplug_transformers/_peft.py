"""Lets PEFT save and merge the adapters of a sharded model. Importing this imports peft.

PEFT has no hook for either step, so its methods are wrapped.
"""

import functools
import inspect
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import peft

from shardplug import Group, collectives, gather_state, layout_of
from shardplug_transformers._saving import groups_in

_INITIAL = "path_initial_model_for_weight_conversion"


def adapt_peft() -> None:
    """Wrap PEFT's methods."""
    model, tuner = peft.PeftModel, peft.tuners.tuners_utils.BaseTuner
    model.save_pretrained = _gathering(model.save_pretrained)
    tuner._unload_and_optionally_merge = _comparing_ties(tuner._unload_and_optionally_merge)


def _gathering(save: Callable[..., None]) -> Callable[..., None]:
    """Wrap `save_pretrained`, so that it gathers the adapters and none of the base model."""

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(save).bind(self, *args, **kwargs)
        call.apply_defaults()
        options = call.arguments
        selected = options["selected_adapters"]
        states = {
            name: peft.get_peft_model_state_dict(
                self,
                options["kwargs"].get("state_dict"),
                name,
                save_embedding_layers=options["save_embedding_layers"],
            )
            for name in self.peft_config
            if selected is None or name in selected
        }
        # With nothing to gather, a program may save on one rank only, so no rank can wait.
        groups = groups_in(*states.values())
        writes = _is_writer(bool(options["is_main_process"]), groups)
        # To convert an adapter such as PiSSA's, PEFT loads its initial values into the model,
        # which takes every rank. Those that do not write throw their files away.
        converts = options[_INITIAL] is not None and bool(writes or groups)
        states = gather_state(states, keep=writes or converts)

        def whole_state(*_: Any, adapter_name: str, **__: Any) -> dict[str, Any]:
            return states[adapter_name]

        def save_in(folder: str) -> None:
            options.update(save_directory=folder, is_main_process=True)
            with mock.patch.object(peft.peft_model, "get_peft_model_state_dict", whole_state):
                save(*call.args, **call.kwargs)

        with collectives.agreeing(groups, "save_pretrained", slow=True), ExitStack() as stack:
            if converts:  # PEFT rewrites that folder's config, which other ranks may be reading
                scratch = stack.enter_context(tempfile.TemporaryDirectory())
                options[_INITIAL] = shutil.copytree(options[_INITIAL], f"{scratch}/initial_values")
            if writes:
                _write_atomically(Path(options["save_directory"]), save_in)
            elif converts:
                save_in(scratch)

    return save_pretrained


def _is_writer(is_main_process: bool, groups: Sequence[Group]) -> bool:
    """The first rank writes, unless the program picks its own, such as one on each host."""
    picks = not is_main_process
    for group in groups:
        picks = any(group.exchange(picks))
    return is_main_process and (picks or not any(group.rank for group in groups))


def _write_atomically(folder: Path, save_in: Callable[[str], None]) -> None:
    """Have each file appear whole, since other ranks may be writing or reading the same ones."""
    if folder.is_file():
        raise ValueError(f"cannot save an adapter in {folder}, which is a file: give a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as draft:
        with suppress(FileNotFoundError):  # PEFT adds to a model card that is already there
            shutil.copy(folder / "README.md", draft)
        save_in(draft)
        for file in [path for path in Path(draft).rglob("*") if path.is_file()]:
            target = folder / file.relative_to(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(file, target)


def _comparing_ties(unload: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap merging. PEFT then checks ties by address, and a sharded tensor has no address."""

    @functools.wraps(unload)
    def unload_and_optionally_merge(
        self: Any, merge: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        config: Any = getattr(self.model, "config", None)
        tied = merge and getattr(config, "tie_word_embeddings", False)
        if not (tied and any(map(layout_of, self.model.parameters()))):
            return unload(self, merge, *args, **kwargs)
        with mock.patch.object(config, "tie_word_embeddings", False):
            model = unload(self, merge, *args, **kwargs)
        with suppress(NotImplementedError, AttributeError):  # it has no head, or no embeddings
            if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
                config.tie_word_embeddings = False
                text = "merging has untied the embeddings, so tie_word_embeddings is now False"
                warnings.warn(text, stacklevel=3)
        return model

    return unload_and_optionally_merge
