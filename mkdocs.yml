site_name: tvmops
site_dir: build/site
# So that the site can be read from a folder, with no server.
use_directory_urls: false

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - tools/site/layout.py
  - tools/site/reference.py

# Paths start at the root of the repository. tools/site/reference.py adds the API reference at the end.
nav:
  - Home: README.md
  - Guides:
      - docs/language-models.md
      - docs/detectors.md
      - docs/own-operators.md
      - docs/migration.md
      - docs/frameworks.md
      - docs/gpu.md
      - docs/tuning.md
      - docs/bundles.md
  - Look-up:
      - docs/operators.md
      - docs/accuracy.md
      - docs/commands.md
      - docs/systems.md
      - docs/benchmarks.md
      - docs/changelog.md
  - Development:
      - docs/architecture.md
      - docs/contributing.md

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # The source is read and never imported, so the site builds without PyTorch.
            allow_inspection: false
            extensions: [tools/site/docstrings.py]
            filters: ["!^_", "!^extra_repr$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
