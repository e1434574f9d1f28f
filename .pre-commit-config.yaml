# The hooks run the tools of the active environment, which `.[test]` installs, so they match `.ci/run`.
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: mypy, language: system, files: ^dotsjax/, pass_filenames: false }
      - { id: lint-imports, name: lint-imports, entry: lint-imports, language: system, files: ^dotsjax/, pass_filenames: false }
