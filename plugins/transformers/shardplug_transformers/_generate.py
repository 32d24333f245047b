"""What each rank of `shardplug generate` runs. Its argument is a file that holds the options."""

import json
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers

import shardplug
from shardplug_transformers import _build, _cli, _files
from shardplug_transformers._load import from_pretrained


def main(job: Path) -> None:
    options = Namespace(**json.loads(job.read_text()))
    _cli.quieten_hub()
    transformers.logging.set_verbosity_error()
    group = shardplug.group_of()
    try:
        with group.agreeing("generate"):
            device = _device(options)
            files = _files.ModelFiles(options.model, options.revision)
            base = files.base()
            config = _build.read_config(base)
            model_class = _model_class(config)
            # An adapter has a tokenizer of its own if the one that it was trained with was saved.
            own = files is not base and files.find("tokenizer_config.json")
            tokenizer, prompt = _encode(options, files if own else base)
            tokens_left = _tokens_left(config, prompt["input_ids"].shape[1])
        if options.seed is not None:
            torch.manual_seed(options.seed)
        model = from_pretrained(
            options.model,
            model_class,
            dtype=options.dtype or ("float32" if device == "cpu" else "auto"),
            device=device,
            quantize=options.quantize,
            memory_per_rank=options.memory_per_rank,
            revision=options.revision,
            progress=sys.stderr.isatty(),
        )
    except (OSError, ValueError, RuntimeError) as error:
        # Every rank has this error. The command prints it once, without a traceback.
        if group.rank == 0:
            job.with_name("problem").write_text(str(error))
        return
    sizes = group.exchange(
        sum(getattr(x, "local_tensor", x.detach)().nbytes for x in model.parameters())
    )

    settings: dict[str, Any] = {"temperature": options.temperature} if options.temperature else {}
    if options.compile:
        shardplug.compile_module(model)
        settings["cache_implementation"] = "static"
    streamer = None
    if group.rank == 0 and options.beams == 1:
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    # The second token compiles, and the line of progress would erase the first.
    gathering = _GatheringStreamer(streamer, held_back=2 * options.compile)
    start = time.perf_counter()
    output = model.generate(
        **{key: prompt[key].to(device) for key in ("input_ids", "attention_mask") if key in prompt},
        max_new_tokens=min(options.max_new_tokens, tokens_left),
        num_beams=options.beams,
        do_sample=options.temperature > 0,
        streamer=gathering if options.beams == 1 else None,
        **settings,
    )
    seconds = time.perf_counter() - start
    skipped = 1 if config.is_encoder_decoder else prompt["input_ids"].shape[1]
    new = shardplug.full_tensor(output)[0, skipped:]
    if group.rank == 0:
        if streamer is None:
            print(tokenizer.decode(new, skip_special_tokens=True), flush=True)
        held = " + ".join(map(shardplug.format_bytes, sizes))
        rate = f"{len(new) / seconds:.1f} a second" + ", compiling included" * options.compile
        print(f"{len(new)} tokens, {rate}; {held}", file=sys.stderr)


class _GatheringStreamer:
    """Gathers each new token, which takes every rank. Only the first rank has a printer."""

    def __init__(self, printer: Any, held_back: int) -> None:
        """The first `held_back` values, which start with the prompt, wait for the next one."""
        self.printer, self.held_back = printer, held_back
        self.waiting: list[torch.Tensor] = []

    def put(self, value: torch.Tensor) -> None:
        self.waiting.append(shardplug.full_tensor(value))
        if len(self.waiting) > self.held_back:
            self._print()

    def end(self) -> None:
        self._print()
        if self.printer:
            self.printer.end()

    def _print(self) -> None:
        for value in self.waiting if self.printer else ():
            self.printer.put(value)
        self.waiting, self.held_back = [], 0


def _device(options: Namespace) -> str:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch finds none")
    return options.device or ("cuda" if torch.cuda.device_count() >= options.ranks else "cpu")


def _model_class(config: Any) -> Any:
    """The class that the config names, or one with a language-model head if that has no head."""
    named = _build.named_class(config)
    if named is not None and named.can_generate():
        return named
    if named is not None and "For" in named.__name__:
        raise ValueError(f"{config.name_or_path!r} is a {named.__name__}, which does not generate")
    seq2seq = config.is_encoder_decoder
    return transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM


def _encode(options: Namespace, files: _files.ModelFiles) -> tuple[Any, Any]:
    """The tokenizer, and the prompt's tokens."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            files.name,
            revision=files.commit,
            local_files_only=bool(files.outage),
            trust_remote_code=False,
        )
    except Exception as error:
        text = _files.reason(error)
        raise ValueError(f"cannot load the tokenizer of {options.model!r}: {text}") from error
    if tokenizer.chat_template and not options.raw:
        chat = [{"role": "system", "content": options.system}] if options.system else []
        chat.append({"role": "user", "content": options.prompt})
        try:
            prompt = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refused the prompt: {error}") from error
    elif options.system:
        raise ValueError("--system needs a chat template, and none is in use")
    else:
        prompt = tokenizer(options.prompt, return_tensors="pt")
    if not prompt["input_ids"].numel():
        raise ValueError(
            "the prompt has no tokens: it is empty, or the model has no tokenizer files"
        )
    return tokenizer, prompt


def _tokens_left(config: Any, length: int) -> int:
    """How many tokens may follow the prompt."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if length >= limit:
        raise ValueError(f"the prompt has {length} tokens, and the model takes fewer than {limit}")
    return limit - (1 if config.is_encoder_decoder else length)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
