site_name: probgen
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            inherited_members: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options: { warnings: false }
nav:
  - probgen: index.md
  - first-model.md
  - learning.md
  - priors.md
  - posterior.md
  - worked-models.md
  - tables.md
  - gaps.md
  - models.md
  - training.md
  - likelihood.md
  - bound.md
  - sampling.md
  - schedules.md
  - pyro.md
  - command-line.md
  - plots.md
  - files.md
  - privacy.md
  - testing.md
  - diffusers.md
  - benchmarks.md
  - reference.md
  - development.md
