"""Write docs/api.md from the docstrings: `python tools/make_api_page.py`."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import fedjax_value as fv
from fedjax_value import flower

PAGE = Path(__file__).parents[1] / "docs/api.md"
SECTIONS = {
    "api": "The front doors",
    "reports": "Their results",
    "games": "Games",
    "clients": "Client values",
    "sample_api": "Sample values",
    "samples": "The parts of sample values",
    "training": "Training",
    "policies": "Policies",
    "data": "Data and scenarios",
    "models": "Models",
    "core": "Metrics, records and execution",
    "accel": "Speed on a CPU",
    "flower": "Flower",
}


def public() -> Iterator[tuple[str, Any]]:
    """Each public function and class, under the name by which it is reached."""
    for name in fv.__all__:
        item = getattr(fv, name)
        if not isinstance(item, ModuleType):
            yield f"fv.{name}", item
            continue
        for inner, member in vars(item).items():
            own = (
                inner in getattr(item, "__all__", [inner])
                and getattr(member, "__module__", "") == item.__name__
            )
            if own and not inner.startswith("_") and callable(member):
                yield f"fv.{name}.{inner}", member
    yield from ((f"fedjax_value.flower.{name}", getattr(flower, name)) for name in flower.__all__)


def call(name: str, node: ast.FunctionDef) -> str:
    """A signature as it stands in the source, without its types."""
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    if any(getattr(mark, "id", "") == "property" for mark in node.decorator_list):
        return name
    return f"{name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(node.args))})"


def prose(node: Any) -> str:
    """A docstring as Markdown: its indented lists of names become bullets."""
    text, mark, example = (ast.get_docstring(node) or "").partition("\n\n>>>")
    text = re.sub(r"(?m)^    (\w+(, \w+)*): ", r"- `\1`: ", text)
    text = re.sub(r"(?m)^(Args|Attributes|Returns):$", r"\1:\n", re.sub(r"(?m)^ +", "", text))
    return text + (f"\n\n```pycon\n>>>{example}\n```" if mark else "")


def constructor(name: str, item: type) -> str:
    """How a dataclass is called."""
    if not dataclasses.is_dataclass(item):
        return ""
    words = []
    for field in inspect.signature(item).parameters.values():
        if item.__module__.endswith(".models") and field.name in ("parent", "name"):
            continue  # Flax adds these to every module.
        if field.kind is field.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(field.name + default(item, field))
    return f"`{name}({', '.join(words)})`\n\n"


def default(item: type, field: inspect.Parameter) -> str:
    """A field's default, as the source of the class or of a base has it."""
    if field.default is field.empty:
        return ""
    classes = [
        ast.parse(inspect.getsource(c)).body[0] for c in item.__mro__ if dataclasses.is_dataclass(c)
    ]
    value = next(
        line.value
        for node in classes
        for line in node.body
        if isinstance(line, ast.AnnAssign) and line.target.id == field.name
    )
    given = {keyword.arg: keyword.value for keyword in getattr(value, "keywords", ())}
    if "default_factory" in given:
        return f"={ast.unparse(given['default_factory'])}()"
    return f"={ast.unparse(given.get('default', value))}"


def entry(name: str, item: Any) -> str:
    """One function, or one class with its methods."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(item)))).body
    if isinstance(node, ast.FunctionDef):
        return f"### {name}\n\n`{call(name, node)}`\n\n{prose(node)}\n"
    lines = [f"### {name}\n\n{constructor(name, item)}{prose(node)}\n"]
    for method in node.body:
        named = isinstance(method, ast.FunctionDef) and not re.match("_(?!_init__)", method.name)
        if named and prose(method):
            own = name if method.name == "__init__" else f".{method.name}"
            lines.append(f"**`{call(own, method)}`** {prose(method)}\n")
    return "\n".join(lines)


def page() -> str:
    """The whole reference."""
    parts = ["# API reference\n\nMade from the docstrings by `tools/make_api_page.py`.\n"]
    for package, title in SECTIONS.items():
        parts.append(f"## {title}\n")
        parts += [
            entry(n, item) for n, item in public() if item.__module__.split(".")[1] == package
        ]
    return "\n".join(parts).replace("=AUTO", "=Execution()")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
