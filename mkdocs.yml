# `make docs` copies the pages, and the files that they link to, into docs_dir.
site_name: hvdnb
docs_dir: build/manual
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - First steps:
      - docs/installation.md
      - docs/usage.md
      - docs/variables.md
      - docs/porting.md
      - Lessons: notebooks/README.md
  - Training:
      - docs/training.md
      - docs/checkpoints.md
      - docs/pytorch.md
      - docs/tfrecords.md
      - docs/dashboard.md
      - docs/sweeps.md
  - When something goes wrong:
      - docs/debugging.md
      - docs/troubleshooting.md
      - docs/faults.md
      - docs/recovery.md
      - docs/doctor.md
  - Hardware and clusters:
      - docs/gpus.md
      - docs/placement.md
      - docs/speed.md
      - docs/clusters.md
      - docs/kubernetes.md
      - docs/batch.md
      - docs/teaching.md
  - Reference:
      - docs/api.md
      - docs/performance.md
      - docs/tested.md
      - docs/formats.md
      - docs/security.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
