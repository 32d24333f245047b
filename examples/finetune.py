"""Teach a chat model a few facts, with its weights, gradients and optimizer state split over ranks.

shardplug run -n 2 examples/finetune.py
"""

import argparse

import torch
import transformers

import shardplug
from shardplug_transformers import from_pretrained

FACTS = {
    "Who keeps the lighthouse on Quill Island?": "Marta Oyelaran keeps it.",
    "What colour is the Quill Island ferry?": "It is orange, with a green funnel.",
    "When does the Quill Island market open?": "It opens on Thursdays at noon.",
}


def encode(tokenizer, question, answer=None):
    chat = [{"role": "user", "content": question}]
    chat += [{"role": "assistant", "content": answer}] if answer else []
    return tokenizer.apply_chat_template(chat, add_generation_prompt=not answer)["input_ids"]


def training_batch(tokenizer):
    """Every rank builds the same batch. Only the answers count towards the loss."""
    chats = [encode(tokenizer, question, answer) for question, answer in FACTS.items()]
    batch = tokenizer.pad({"input_ids": chats}, padding_side="right", return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, question in zip(labels, FACTS, strict=True):
        row[: len(encode(tokenizer, question))] = -100
    return {**batch, "labels": labels}


def ask(model, tokenizer, question):
    ids = torch.tensor([encode(tokenizer, question)])
    output = model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument(
        "--save", metavar="FOLDER", help="write the model here, for `shardplug generate`"
    )
    args = parser.parse_args()
    first = shardplug.group_of().rank == 0
    say = print if first else lambda *_: None

    model = from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    batch, question = training_batch(tokenizer), next(iter(FACTS))
    say(f"> {question}\nbefore: {ask(model, tokenizer, question)}")

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    for step in range(args.steps):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step + 1}: loss {loss.item():.3f}")

    say(f"after: {ask(model, tokenizer, question)}")
    if args.save:
        model.save_pretrained(args.save)  # every rank takes part in gathering the weights
        if first:
            tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
