site_name: byrote
site_description: Detects memorization of training data in diffusion models.
use_directory_urls: false # links then work in site/ without a server
exclude_docs: "*.py*"

theme:
  name: material
  font: false # no request to a font service
  features: [content.code.copy, navigation.indexes, navigation.sections]

nav:
  - index.md
  - Guides: [audit.md, copies.md, sweep.md, fine-tune.md, scan.md, mitigate.md, scale.md, lab.md]
  - Background: [statistics.md, validation.md, architecture.md]
  - Reference:
      - reference/index.md
      - reference/cli.md
      - reference/inputs.md
      - reference/models.md
      - reference/results.md
      - reference/formats.md
      - reference/testbed.md
      - reference/api.md
      - reference/diffusion.md
      - reference/geometry.md
      - reference/lab.md

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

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
          paths: [src]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
            extensions: [docs/fence_doctests.py]
            filters: ["!^_", "!^(attach|attach_from|list_files|load_files)$"] # internal hooks of results
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
