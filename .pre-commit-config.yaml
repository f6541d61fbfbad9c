# The hooks use the tools in the active environment: pip install -e ".[dev]"
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: ruff check --fix, language: system, types: [python]}
      - {id: format, name: format, entry: ruff format, language: system, types: [python]}
      - {id: pyright, name: pyright, entry: pyright, language: system, pass_filenames: false}
      - {id: imports, name: imports, entry: lint-imports, language: system, pass_filenames: false}
