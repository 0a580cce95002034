# `.venv/bin/pre-commit install` enables these. They run the tool versions in constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        types: [c++]
      - id: lint-imports
        name: import direction
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
