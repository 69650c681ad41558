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
  - Train with derivatives in the loss: [jacobians.md, training.md, per-sample.md, sparse.md]
  - Solve PDEs: [second-derivatives.md, pdes.md]
  - Check a gradient: [checking.md, commands.md]
  - See what a step computes and keeps: [pictures.md, memory.md]
  - Make a derivative faster: [formulas.md, timing.md]
  - Work with many shapes and checkpoints: [ragged.md, svd.md, adapters.md]
  - Look something up: [api.md, benchmarks.md, devices.md, versions.md, CHANGELOG.md]
  - Change Derivant: [architecture.md, internals.md]
