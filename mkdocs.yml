site_name: Derivant
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - docs/hooks.py
exclude_docs: |
  hooks.py
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            filters: ["!^_", "^__matmul__$"]
            docstring_options: {warn_unknown_params: false}
nav:
  - index.md
  - switching.md
  - Jacobians and Laplacians: [jacobians.md, training.md, per-sample.md, sparse.md, second-derivatives.md]
  - PDEs: [pdes.md]
  - Is my gradient right?: [checking.md]
  - Why is it slow?: [formulas.md, timing.md]
  - What does it compute and keep?: [pictures.md, memory.md]
  - Many shapes: [ragged.md]
  - Reference: [devices.md, api.md, benchmarks.md, architecture.md, internals.md, CHANGELOG.md]
