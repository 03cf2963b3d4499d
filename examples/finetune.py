"""Fine-tunes a pretrained sentence encoder to tell reviews of praise from complaints.

    pip install torch transformers
    nexus-trio run -n 3 --min 2 examples/finetune.py --kill

It fetches sentence-transformers/all-MiniLM-L6-v2 (90 MB) from the Hugging Face hub, unless
`--model` names another model or a folder. The reviews are made up from the word lists below.
"""

import argparse
import functools
import itertools
import os
import signal
from typing import Any

import torch
import transformers
import trio

from nexus_elastic.training import StepOutcome, Sync, Worker, train

PHRASES = ["The {} was {}.", "Frankly, I found the {} {}.", "Everyone called the {} {}."]
THINGS = ["film", "soup", "hotel", "concert"]
TRAINING = [["awful", "dull", "terrible", "disappointing"], ["great", "lovely", "superb", "good"]]
HELD_OUT = [["dreadful", "boring", "poor"], ["wonderful", "excellent", "delightful"]]


def reviews(words: list[list[str]]) -> list[tuple[str, int]]:
    return [
        (phrase.format(thing, word), label)
        for label, group in enumerate(words)
        for phrase, thing, word in itertools.product(PHRASES, THINGS, group)
    ]


async def main(name: str, kill: bool) -> None:
    transformers.logging.set_verbosity_error()  # The new head is meant to be new.
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)

    def collate(samples: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*samples, strict=True)
        tokens = tokenizer(list(texts), padding=True, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    held_out = collate(reviews(HELD_OUT))

    def accuracy(model: Any) -> torch.Tensor:
        return (model(**held_out).logits.argmax(1) == held_out["labels"]).float().mean()

    def on_step(worker: Worker, outcome: StepOutcome) -> None:
        if outcome.averaged and worker.comm.rank == 0:
            rate = optimizer.param_groups[0]["lr"]
            print(
                f"step {worker.steps}/{worker.total_steps}: {worker.comm.size} ranks, lr {rate:.1e}"
            )
        if kill and worker.steps == 4 and worker.comm.members[worker.comm.rank].id == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    state = await train(
        model,
        optimizer,
        reviews(TRAINING),
        lambda model, batch: model(**batch).loss,
        batch_size=8,
        epochs=2,
        policy=Sync(global_batch=16),
        collate_fn=collate,
        scheduler=lambda total: transformers.get_linear_schedule_with_warmup(optimizer, 2, total),
        max_grad_norm=1.0,
        evaluate=accuracy,
        on_step=on_step,
    )
    print(f"{state.samples} samples; accuracy on words it has not seen: {state.evaluations[1]:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune a sentence encoder.")
    parser.add_argument("--model", dest="name", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--kill", action="store_true", help="send rank 1 a SIGKILL after 4 steps")
    trio.run(functools.partial(main, **vars(parser.parse_args())))
