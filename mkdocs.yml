# `make docs` builds the manual with this file. The site loads nothing from other hosts.
site_name: eagle-tree
strict: true
use_directory_urls: false # The pages then also open as local files.
exclude_docs: |
  /tools/
hooks:
  - docs/tools/site_hooks.py

# In strict mode, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The default fonts would come from Google's servers.
  icon:
    logo: material/file-tree
  features:
    - content.code.copy
    - navigation.footer
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      toggle: { icon: material/weather-sunny, name: Switch to light mode }
extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - def_list
  - toc:
      permalink: true

plugins:
  - search:
      # Splitting at underscores and dots too lets "drafting" find `Head.start_drafting`.
      separator: '[\s\-_,:!=\[\]()"`/.]+'
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null # The docstrings are plain Markdown.
            filters: ["!^_", "^__call__$"]
            inherited_members: [readout, shape] # The EAGLE heads get these from private bases.
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 80

nav:
  - Home: index.md
  - Install and overview: repository/README.md
  - Tutorials:
      - A first run: tutorials/first-run.md
      - Change the tree: tutorials/change-the-tree.md
      - tutorials/write-a-drafter.md
      - tutorials/train-a-head.md
      - tutorials/write-a-head.md
      - tutorials/ablation.md
      - tutorials/images.md
      - tutorials/reinforcement-learning.md
  - How-to guides:
      - how-to/evaluation.md
      - how-to/replay.md
      - how-to/large-targets.md
      - how-to/analysis.md
      - how-to/training.md
      - how-to/ablations.md
      - how-to/cluster.md
      - how-to/interchange.md
      - how-to/serving.md
      - how-to/learning.md
      - how-to/rollouts.md
      - how-to/gpu.md
      - how-to/quantized.md
      - how-to/images.md
      - how-to/encoder-decoder.md
  - Explanations:
      - explanations/eagle.md
      - explanations/papers.md
      - explanations/engine.md
      - explanations/thoughts.md
      - architecture.md
  - Reference:
      - reference/glossary.md
      - reference/usage.md
      - reference/methods.md
      - reference/processors.md
      - reference/models.md
      - reference/plugins.md
      - reference/api.md
      - reference/metrics.md
      - reference/formats.md
      - reference/performance.md
  # site_hooks.py appends the generated pages to these two sections.
  - Commands:
      - Overview: reference/commands.md
  - Classes and functions:
      - Overview: reference/classes.md
  - Upgrade steps: repository/CHANGELOG.md
