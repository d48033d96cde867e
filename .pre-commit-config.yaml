repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy, import layers and the manual
        entry: bash .ci/lint
        language: system
        pass_filenames: false
        always_run: true
