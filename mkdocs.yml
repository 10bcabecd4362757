# The manual. scripts/lint builds it into build/manual, and `.venv/bin/mkdocs serve` shows it.
site_name: ema-sidecar
site_dir: build/manual
use_directory_urls: false # So that it opens from the disk.
hooks: [scripts/source_links.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client/python]
          options:
            allow_inspection: false # The sources are only read, so the manual needs no build.
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/install.md
      - guides/own-loop.md
      - guides/diffusers.md
      - guides/trainer.md
      - guides/lightning.md
      - guides/accelerate.md
      - guides/replace-ema.md
      - guides/resume.md
      - guides/evaluate.md
      - guides/sweep.md
      - guides/windows.md
      - guides/merge.md
      - guides/teachers.md
      - guides/many-runs.md
      - guides/gpu.md
      - guides/distributed.md
      - guides/sharded-trainer.md
      - guides/sizing.md
      - guides/slurm.md
      - guides/containers.md
      - guides/remote.md
      - guides/monitor.md
      - guides/troubleshoot.md
      - guides/clean-up.md
  - Reference:
      - reference/words.md
      - reference/guarantees.md
      - reference/schedules.md
      - reference/tensors.md
      - reference/python.md
      - reference/integrations.md
      - reference/drop-ins.md
      - reference/cpp.md
      - reference/emad.md
      - reference/emactl.md
      - reference/limits.md
      - reference/metrics.md
      - reference/formats.md
      - reference/protocol.md
  - The project:
      - benchmarks.md
      - hardware.md
      - internals.md
      - development.md
