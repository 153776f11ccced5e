site_name: confbound
site_dir: build/site
use_directory_urls: false
theme: readthedocs
hooks: [docs/site_hooks.py]
exclude_docs: "*.py\n__pycache__/"
not_in_nav: examples/
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false
nav:
  - Home: index.md
  - Models:
      - getting-started.md
      - your-model.md
      - episodes.md
      - average.md
      - decisions.md
      - bounds.md
      - robust.md
  - Without a model:
      - continuous.md
      - training.md
      - continuous-theorems.md
      - logs.md
      - log-files.md
      - log-checks.md
      - offpolicy.md
  - Tools:
      - command-line.md
      - plots.md
  - Background:
      - guarantee.md
      - theory.md
      - performance.md
      - architecture.md
      - CHANGELOG.md
      - file-format.md
  - reference.md
