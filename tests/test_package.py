import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", sorted(EXAMPLES))
def test_a_page_s_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "example"})


def test_importing_loads_only_the_numeric_stack_and_changes_no_setting():
    code = """
import sys, jax, flax.linen, optax
settings, loaded = dict(jax.config.values), set(sys.modules)
import fedjax_value
assert settings == dict(jax.config.values)
assert not jax._src.xla_bridge.backends_are_initialized()
print(*{name.split(".")[0] for name in set(sys.modules) - loaded})
"""
    added = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not added & {
        "pandas",
        "matplotlib",
        "tensorflow_datasets",
        "PIL",
        "tyro",
        "rich",
        "torch",
    }
