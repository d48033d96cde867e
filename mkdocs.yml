site_name: torchregress
strict: true
theme:
  name: material
  font: false
nav:
  - index.md
  - tables.md
  - methods.md
  - sls.md
  - forecasting.md
  - tariffs.md
  - lifetimes.md
  - redshifts.md
  - constraints.md
  - calibration.md
  - diagnostics.md
  - explaining.md
  - own_parts.md
  - callbacks.md
  - inference.md
  - sequential.md
  - simulators.md
  - scaling.md
  - configuration.md
  - formats.md
  - benchmarks.md
  - architecture.md
  - API reference:
      - api/estimator.md
      - api/model.md
      - api/losses.md
      - api/constraints.md
      - api/calibration.md
      - api/distributions.md
      - api/lightning.md
      - api/metrics.md
      - api/inference.md
      - api/tables.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_submodules: false
            show_source: false
            merge_init_into_class: true
            members_order: source
            # One entry of Args often describes several arguments.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
