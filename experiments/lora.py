"""Six clients tune LoRA adapters on distilgpt2: round values, whole-run values and their reports.

Five hold text that ships with Python, under the Python Software Foundation's licence, and one holds
random tokens. It needs the `lm` extra, and downloads the model from the Hugging Face hub.
"""

import ast
import dataclasses
import functools
import inspect
import pydoc_data.topics
import time
import tokenize
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import numpy as np
import peft
import torch
import transformers
from common import timing

import fedjax_value as fv
from fedjax_value.cli import console, launch
from fedjax_value.core.checks import InputError
from fedjax_value.core.flags import check_flags

State = dict[str, torch.Tensor]
WIDTH, BATCH = 64, 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """The flags that this script shares with lora_samples.py."""

    model: str = "distilbert/distilgpt2"
    """A causal language model's name or folder."""
    rounds: int = 2
    seed: int = 0
    overwrite: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lora(Tuning):
    """Tune adapters on a language model by FedAvg, and value the rounds and the clients' data."""

    rows: int = 16
    """Each client's rows of 64 tokens."""
    validation_tokens: int = 4000
    trainings: float = 2
    """The budget of the whole-run values."""
    learning_rate: float = 3e-3
    check: bool = False
    """Set the last round's values against all 64 coalitions, and time bare forward passes."""
    out: Path = Path("runs/lora")


def texts() -> dict[str, str]:
    """Five kinds of real text."""

    def sources(names: str) -> list[str]:
        return [inspect.getsource(import_module(name)) for name in names.split()]

    def docstrings(names: str) -> str:
        nodes = (node for source in sources(names) for node in ast.walk(ast.parse(source)))
        kinds = ast.Module, ast.ClassDef, ast.FunctionDef
        return "\n".join(ast.get_docstring(n) or "" for n in nodes if isinstance(n, kinds))

    def comments(source: str) -> list[str]:
        tokens = tokenize.generate_tokens(iter(source.splitlines(True)).__next__)
        return [token.string[1:] for token in tokens if token.type == tokenize.COMMENT]

    found = {
        "reference": "\n".join(pydoc_data.topics.topics.values()),
        "networking": docstrings("smtplib imaplib ftplib http.client"),
        "numbers": docstrings("statistics fractions random"),
        "comments": "".join(line for s in sources("difflib pickle") for line in comments(s)),
        "code": "\n".join(ast.unparse(ast.parse(source)) for source in sources("argparse")),
    }
    return {name: " ".join(text.split())[:60_000] for name, text in found.items()}


def load(options: Any) -> tuple[Any, Any]:
    """Check --out, and give the model with fresh adapters, and its tokenizer."""
    if options.out.exists() and not options.overwrite:
        raise InputError(f"{options.out} exists; choose another --out or pass --overwrite")
    torch.manual_seed(options.seed)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, use_cache=False)
    config = peft.LoraConfig(r=8, fan_in_fan_out=base.config.model_type == "gpt2")
    model = peft.get_peft_model(base, config).eval()  # With no dropout, a run repeats exactly.
    return model, transformers.AutoTokenizer.from_pretrained(options.model)


def token_rows(tokenizer: Any, name: str, text: str, width: int, needed: int) -> np.ndarray:
    """The text as rows of `width` inputs and one more target."""
    ids = np.array(tokenizer(text, verbose=False)["input_ids"])
    rows = ids[: len(ids) - len(ids) % (width + 1)].reshape(-1, width + 1)
    if len(rows) < needed:
        raise InputError(f"the text {name} has only {len(rows)} rows: ask for fewer")
    return rows


def federation(options: Lora, tokenizer: Any) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Each client's rows of tokens; and validation rows, evenly from the real texts."""
    rng, count = np.random.default_rng(options.seed), -(-options.validation_tokens // WIDTH)
    clients, held = {}, []
    for number, (name, text) in enumerate(texts().items()):
        kept = len(range(number, count, 5))
        rows = rng.permutation(token_rows(tokenizer, name, text, WIDTH, options.rows + kept))
        clients[name] = torch.tensor(rows[kept:][: options.rows])
        held.append(torch.tensor(rows[:kept]))
    clients["junk"] = torch.tensor(rng.integers(len(tokenizer), size=(options.rows, WIDTH + 1)))
    return clients, torch.cat(held)


def adapters(model: Any) -> State:
    """A copy of what is trained."""
    return {key: tensor.clone() for key, tensor in peft.get_peft_model_state_dict(model).items()}


def tuned(model: Any, start: State, rows: torch.Tensor, rate: float) -> State:
    """One client's pass over its rows, with Adam."""
    peft.set_peft_model_state_dict(model, start)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for batch in rows.split(BATCH):
        logits = model(input_ids=batch[:, :-1]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return adapters(model)


def main(options: Lora) -> None:
    """Train, value and report."""
    check_flags(options, "rows", "validation_tokens")
    model, tokenizer = load(options)
    (clients, held), first = federation(options, tokenizer), adapters(model)
    sizes = {name: len(rows) for name, rows in clients.items()}
    x, y = {"input_ids": held[:, :-1]}, held[:, 1:]
    write = {"name": f"{options.model} on text from Python", "overwrite": options.overwrite}

    @functools.cache
    def trained(names: tuple[str, ...], rounds: int) -> State:
        if not rounds:
            return first
        after = [update(names if rounds > 1 else (), rounds - 1, name) for name in names]
        return {key: sum(own[key] for own in after) / len(after) for key in first}  # Equal sizes.

    @functools.cache
    def update(names: tuple[str, ...], done: int, name: str) -> State:
        return tuned(model, trained(names, done), clients[name], options.learning_rate)

    everybody = tuple(clients)
    for done in range(options.rounds):
        before = trained(everybody, done)
        after = {name: update(everybody if done else (), done, name) for name in everybody}
        value = functools.partial(fv.value_round, model, before, after, sizes, (x, y))
        began, found = time.perf_counter(), value("surrogate", fv.negative_loss)
        seconds = time.perf_counter() - began
        console.say(f"Round {done + 1}, valued in {seconds:.0f} s. {found}")
        found.report(options.out / f"round-{done + 1}", **write)
        if options.check and done + 1 == options.rounds:
            check(model, x, found, seconds, value)

    def train(members: np.ndarray) -> Any:
        names = tuple(name for name, member in zip(everybody, members, strict=True) if member)
        peft.set_peft_model_state_dict(model, trained(names, options.rounds))
        return model

    peft.set_peft_model_state_dict(model, first)
    settings = {"trainings": options.trainings, "metric": fv.negative_loss, "ids": everybody}
    key = jax.random.key(options.seed)
    study = fv.WholeRunStudy([*sizes.values()], y, key, x_val=x, start=model, **settings)
    study.complete(train)
    worth = fv.ClientValues.of(study, rounds=options.rounds, learning_rate=options.learning_rate)
    console.say(f"{worth}\nPeak memory: {timing.peak_gb():.2f} GB")
    console.say(f"Report: {worth.report(options.out / 'whole-run', **write)}")


def check(model: Any, x: Any, found: fv.Values, seconds: float, value: Callable) -> None:
    """The surrogate's error, and its time against that of as many bare forward passes."""
    began = time.perf_counter()
    with torch.no_grad():
        for rows in x["input_ids"].repeat(2, 1).split(5):
            model(input_ids=rows)
    bare = (time.perf_counter() - began) / 2 * int(found.estimate.evaluations)
    console.say(
        f"The valuation took {seconds / bare:.2f} times its bare forward passes' {bare:.0f} s"
    )
    truth = value("exact", fv.negative_loss).values
    error = np.linalg.norm(found.values - truth) / np.linalg.norm(truth)
    console.say(f"Relative error from the exact values {np.round(truth, 4)}: {error:.3f}")


if __name__ == "__main__":
    launch(Lora, main)
