site_name: torchrelay
site_description: Train on any number of devices, resume on any other number, release to any machine.
strict: true
use_directory_urls: false  # so that site/index.html opens without a server

nav:
  - Home: index.md
  - Train:
      - A first run: training.md
      - A batch larger than memory: micro-batches.md
      - How it works: how-it-works.md
      - GPUs: gpus.md
      - Checkpoints: checkpoints.md
      - Jobs that get pre-empted: preemption.md
      - Streams: streams.md
      - Buckets and the Hub: stores.md
      - Many machines: many-machines.md
      - Models larger than a device: fsdp.md
      - transformers: transformers.md
      - Lightning: lightning.md
      - Asynchronous training: modelsync.md
      - Softmax and tune: softmax-and-tune.md
      - Examples: examples.md
  - Release:
      - Releasing: releasing.md
      - Torch7 models: torch7.md
  - Look up:
      - Warnings and errors: troubleshooting.md
      - Python reference: reference.md
      - Command reference: commands.md
      - Glossary: glossary.md
      - Checkpoint format: checkpoint-format.md
      - Moving over: migrating.md
      - Limits and trust: limits.md
      - Benchmarks: benchmarks.md
      - Changelog: changelog.md
  - Develop:
      - Architecture: architecture.md
      - Contributing: contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code, so the site loads nothing from elsewhere.
  navigation_depth: 3
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [scripts/site_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            extensions: [scripts/site_hooks.py:Reference]
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
