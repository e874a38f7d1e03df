site_name: jaxvae
site_dir: build/site
use_directory_urls: false # The built pages can then be opened without a server.
watch: [README.md]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

nav:
  - Home: index.md
  - install.md
  - models.md
  - checkpoints.md
  - cli.md
  - files.md
  - serving.md
  - tuning.md
  - training.md
  - sharding.md
  - translation.md
  - porting.md
  - performance.md
  - architecture.md
  - api.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            extensions: [docs/hooks.py:HideSpec]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
