site_name: schuss
strict: true
validation:
  anchors: warn
  omitted_files: warn
use_directory_urls: false  # so that site/ opens without a server

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

extra_css: [wide.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search:
      separator: '[\s\-.,:;=()\[\]"]+'  # so that "Lion" finds schuss.Lion
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}
            docstring_section_style: list
            extensions: [.ci/docstring_markdown.py]
            filters: public
            heading_level: 3
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Getting started: index.md
  - Guides:
      - fine-tuning.md
      - large-models.md
      - pre-training.md
      - mixture-of-experts.md
      - diffusion.md
      - large-batch.md
      - sparse-embeddings.md
      - checkpoints.md
      - distributed.md
      - trainers.md
      - coming-from.md
      - writing-a-rule.md
  - Reference:
      - optimizers.md
      - matrices.md
      - options.md
      - groups.md
      - schedules.md
      - clipping.md
      - ema.md
      - low-precision.md
      - memory.md
      - mup.md
      - monitoring.md
      - checkpoint-loading.md
      - sharding.md
      - integrations.md
      - rule-language.md
      - classic.md
      - platforms.md
      - benchmarks.md
      - reference.md
  - For contributors:
      - architecture.md
      - backends.md
      - formats.md
      - layers.md
