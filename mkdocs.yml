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
  - Start here:
      - getting-started.md
      - choosing.md
      - glossary.md
  - How to use a model:
      - your-model.md
      - episodes.md
      - storm.md
      - average.md
      - decisions.md
      - robust.md
      - parametric.md
      - bounds.md
      - plots.md
  - How to use a simulator:
      - continuous.md
      - training.md
      - continuous-theorems.md
  - How to use real trials:
      - trials.md
  - How to use a log:
      - logs.md
      - log-files.md
      - offpolicy.md
      - log-checks.md
  - Explanation:
      - guarantee.md
      - theory.md
      - results.md
      - performance.md
      - architecture.md
  - Reference:
      - reference.md
      - command-line.md
      - json.md
      - file-format.md
      - CHANGELOG.md
