site_name: lavis-cl
strict: true
use_directory_urls: false  # so that the pages also open from a folder
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}

theme:
  name: material
  font: false  # fetches nothing
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [manual.css]
hooks: [docs/generate.py]
exclude_docs: |
  *.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            filters: public
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            merge_init_into_class: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Start:
      - Home: index.md
      - installing.md
      - tutorial-photos.md
      - tutorial-method.md
      - concepts.md
  - Guides:
      - running.md
      - cluster.md
      - reports.md
      - lavis.md
      - own-data.md
      - using.md
      - serving.md
      - extending.md
      - own-backbone.md
      - own-benchmark.md
      - troubleshooting.md
  - The papers:
      - reproducing.md
      - departures.md
      - results.md
      - speed.md
      - verified.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/methods.md
      - reference/backbones.md
      - reference/benchmarks.md
      - reference/files.md
      - reference/scoring.md
      - reference/serving.md
      - reference/formats.md
      - reference/api.md
      - Changelog: changelog.md
