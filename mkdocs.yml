site_name: thinwire
site_description: Train PyTorch models across slow links and unreliable workers
site_dir: build/site
strict: true
# The pages then also open from a folder, with no server.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # no requests to a font service
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true

extra_css: [style.css]
hooks: [docs/command_help.py]
exclude_docs: |
  *.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            extensions: [docs/default_values.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/chat-model.md
      - tutorials/own-loop.md
      - tutorials/voting-optimizer.md
  - How-to guides:
      - how-to/choose-a-method.md
      - how-to/machines.md
      - how-to/services.md
      - how-to/watch-a-run.md
      - how-to/checkpoints.md
      - how-to/training-loop.md
      - how-to/huggingface.md
      - how-to/recipes.md
      - how-to/accelerate.md
      - how-to/lightning.md
      - how-to/large-models.md
      - how-to/auto.md
      - how-to/moving.md
      - how-to/troubleshooting.md
  - Reference:
      - Python API:
          - reference/api/optimizers.md
          - reference/api/groups.md
          - reference/api/checkpoints.md
          - reference/api/sharding.md
          - reference/api/auto.md
          - reference/api/trainers.md
          - reference/api/errors.md
      - reference/cli.md
      - reference/combinations.md
      - reference/data.md
      - reference/files.md
      - reference/platforms.md
      - reference/benchmarks.md
  - Explanation:
      - explanation/vote.md
      - explanation/streaming.md
      - explanation/failures.md
      - explanation/architecture.md
