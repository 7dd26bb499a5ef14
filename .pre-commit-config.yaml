# Local hooks that install their own tools. Keep the versions equal to requirements-dev.txt's.
ci:
  autofix_prs: false
  autoupdate_schedule: quarterly
  skip: [mypy]  # it needs torch, which is over pre-commit.ci's size limit

repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        types_or: [python, pyi]
        additional_dependencies: [ruff==0.17.8]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        types_or: [python, pyi]
        additional_dependencies: [ruff==0.17.8]
      - id: mypy
        name: mypy
        entry: mypy
        language: python
        types_or: [python, pyi]
        exclude: ^test/
        pass_filenames: false
        additional_dependencies: [mypy==2.5.0, torch==2.13.0, numpy==2.4.6]
      - id: import-linter
        name: import-linter
        entry: lint-imports --no-cache
        language: python
        files: ^points_kernels/
        pass_filenames: false
        additional_dependencies: [import-linter==2.18]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: python
        files: \.(h|cpp|cuh|cu)$
        additional_dependencies: [clang-format==23.1.5]
