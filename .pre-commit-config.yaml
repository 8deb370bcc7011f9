# These use .venv, so they are the versions that .ci/run uses.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false}
      - {id: imports, name: import layers, entry: .venv/bin/lint-imports, language: system, pass_filenames: false}
      - id: document-keys
        name: key tables
        entry: .venv/bin/python scripts/document_keys.py
        language: system
        files: ^(conf|llmtrain/config)/
        pass_filenames: false
