"""Teach a chat model a few facts with LoRA, in transformers' Trainer and split over ranks.

shardplug run -n 2 examples/finetune.py --stop-after 8   # or stop it with SIGTERM
shardplug run -n 3 examples/finetune.py --resume

The losses are those of `python examples/finetune.py`. It needs `pip install peft`.
"""

import argparse

import peft
import torch
import transformers

import shardplug
from shardplug_transformers import Trainer, from_pretrained

FACTS = {
    "Who keeps the lighthouse on Quill Island?": "Marta Oyelaran keeps it.",
    "What colour is the Quill Island ferry?": "It is orange, with a green funnel.",
    "When does the Quill Island market open?": "It opens on Thursdays at noon.",
    "What grows on Quill Island?": "Pears and black oats grow there.",
    "How many people live on Quill Island?": "About four hundred live there.",
}


def encode(tokenizer, question, answer=None):
    chat = [{"role": "user", "content": question}]
    chat += [{"role": "assistant", "content": answer}] if answer else []
    return tokenizer.apply_chat_template(chat, add_generation_prompt=not answer)["input_ids"]


def sample(tokenizer, question, answer):
    """Only the answer counts towards the loss."""
    ids, start = encode(tokenizer, question, answer), len(encode(tokenizer, question))
    return {"input_ids": ids, "labels": [-100] * start + ids[start:]}


def ask(model, tokenizer, question):
    ids = torch.tensor([encode(tokenizer, question)], device=model.device)
    mask = torch.ones_like(ids)
    output = model.eval().generate(ids, attention_mask=mask, max_new_tokens=16, use_cache=True)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def say(text):
    if shardplug.group_of().rank == 0:
        print(text, flush=True)


class Progress(transformers.TrainerCallback):
    """Prints each loss, and saves and stops after a given step."""

    def __init__(self, stop_after):
        self.stop_after = stop_after

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.stop_after:
            control.should_save = control.should_training_stop = True

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            say(f"step {state.global_step}: loss {logs['loss']:.4f}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--steps", type=int, default=24)
    add(
        "--output",
        default="trainer_output",
        metavar="FOLDER",
        help="for checkpoints and the adapter",
    )
    add(
        "--stop-after", type=int, metavar="STEP", help="save a checkpoint after this step, and stop"
    )
    add("--resume", action="store_true", help="go on from the last checkpoint, on any ranks")
    add("--save", metavar="FOLDER", help="also write the merged model, for `shardplug generate`")
    return parser.parse_args()


def main():
    args = parse_arguments()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = from_pretrained(args.model, dtype=torch.float32)
    transformers.set_seed(0)  # every rank must draw the same adapter
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05)
    model = peft.get_peft_model(model, lora)

    trainer = Trainer(
        model,
        transformers.TrainingArguments(
            args.output,
            use_cpu=not torch.cuda.is_available(),
            max_steps=args.steps,
            per_device_train_batch_size=3,  # the whole batch, on any number of ranks
            learning_rate=3e-3,
            logging_steps=1,
            save_steps=8,
            save_total_limit=1,
            enable_jit_checkpoint=True,
            disable_tqdm=True,
        ),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=[sample(tokenizer, *fact) for fact in FACTS.items()],
        processing_class=tokenizer,
        callbacks=[Progress(args.stop_after)],
    )
    trainer.remove_callback(transformers.PrinterCallback)

    question = next(iter(FACTS))
    say(f"> {question}\nbefore: {ask(model, tokenizer, question)}")
    if (step := trainer.train(resume_from_checkpoint=args.resume).global_step) < args.steps:
        say(f"stopped after step {step}: go on with --resume")
        return
    say(f"after: {ask(model, tokenizer, question)}")

    trainer.save_model()  # every rank makes this call, and the first one writes
    say(f"the adapter is in {args.output}")
    if args.save:
        model.config.use_cache = True  # Trainer turned it off
        model.merge_and_unload().save_pretrained(args.save)
        if trainer.is_world_process_zero():
            tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
