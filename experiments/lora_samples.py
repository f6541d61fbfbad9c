"""Five clients tune LoRA adapters on distilgpt2. Which of their examples are junk?

The values come from the saved adapters alone. The text is that of `lora.py`. It needs the `lm`
extra, and downloads the model from the Hugging Face hub.
"""

import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import timing
from lora import BATCH, Tuning, adapters, load, texts, token_rows, tuned

import fedjax_value as fv
from fedjax_value.cli import console, launch
from fedjax_value.core.checks import check_choice, check_range
from fedjax_value.core.flags import check_flags
from fedjax_value.reports import scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraSamples(Tuning):
    """Tune adapters on partly corrupted text, and value every example from the checkpoints."""

    rows: int = 100
    """Each client's examples."""
    tokens: int = 32
    """In each example."""
    validation_rows: int = 10
    """From each of the five texts."""
    share: float = 0.1
    """The part of the examples that is junk."""
    junk: str = "random"
    """random tokens, or an example's own tokens, shuffled."""
    learning_rate: float = 1e-3
    explain: int = 0
    """Also show what caused the loss of so many validation rows. Each takes longer."""
    out: Path = Path("runs/lora-samples")


def federation(options: LoraSamples, tokenizer: Any) -> tuple[dict[str, np.ndarray], Any, Any]:
    """Each client's rows of tokens, which of all those are junk, and the validation rows."""
    rng, needed = np.random.default_rng(options.seed), options.rows + options.validation_rows
    clients, junk, held = {}, [], []
    for name, text in texts().items():
        rows = rng.permutation(token_rows(tokenizer, name, text, options.tokens, needed))
        own = rows[: options.rows]
        bad = rng.permutation(options.rows) < options.share * options.rows
        corrupted = rng.integers(len(tokenizer), size=own.shape)
        corrupted = rng.permuted(own, axis=1) if options.junk == "shuffled" else corrupted
        clients[name] = np.where(bad[:, None], corrupted, own)
        junk.append(bad)
        held.append(rows[options.rows :][: options.validation_rows])
    return clients, np.concatenate(junk), np.concatenate(held)


def main(options: LoraSamples) -> None:
    """Train, value and report."""
    check_flags(options, "rows", "tokens")
    check_choice("--junk", options.junk, ("random", "shuffled"))
    check_range("--share", options.share, 0, 1)
    model, tokenizer = load(options)
    clients, junk, held = federation(options, tokenizer)

    checkpoints, began = [adapters(model)], time.process_time()
    for _ in range(options.rounds):
        orders = (torch.tensor(rows)[torch.randperm(len(rows))] for rows in clients.values())
        after = [tuned(model, checkpoints[-1], rows, options.learning_rate) for rows in orders]
        checkpoints.append({key: sum(own[key] for own in after) / len(after) for key in after[0]})
    training, began = time.process_time() - began, time.process_time()

    def pair(rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        return {"input_ids": rows[:, :-1]}, rows[:, 1:]

    explained = np.linspace(0, len(held) - 1, options.explain).astype(int).tolist()
    found = fv.value_samples(
        model,
        checkpoints,
        {name: pair(rows) for name, rows in clients.items()},
        pair(held),
        learning_rate=options.learning_rate,
        batch_size=BATCH,
        local_epochs=1,
        optimizer="adam",
        groups={f"row {row}": [row] for row in explained},
    )
    cost, loss = (time.process_time() - began) / training, found.loss
    in_all = (time.process_time() - began) / training
    console.say(
        f"{found}\nAUC of real text against junk: {scores.auc(found.values, junk):.3f} by value, "
        f"{scores.auc(-loss, junk):.3f} by the example's own loss\n"
        f"CPU time: {training:.0f} s to train, {cost:.2f} times that to value, and "
        f"{in_all:.2f} times with the losses\n"
        f"Peak memory: {timing.peak_gb():.2f} GB"
    )
    page = found.report(
        options.out,
        name=f"{options.model} on text from Python",
        text=lambda x: tokenizer.decode(x["input_ids"]),
        overwrite=options.overwrite,
    )
    console.say(f"Report: {page}")


if __name__ == "__main__":
    launch(LoraSamples, main)
