# `make docs` builds this into site/. Neither the build nor the pages need a network.
site_name: zarr_gpu
site_description: Read and write Zarr straight into and out of GPU memory
use_directory_urls: false # so that site/index.html works without a server

nav:
  - Getting started: index.md
  - Arrays:
      - reading.md
      - writing.md
      - layout.md
      - stores.md
      - disk-cache.md
      - gpudirect.md
  - Tasks:
      - training.md
      - imaging.md
      - ome-zarr.md
      - xarray.md
      - dask.md
      - command-line.md
      - testing.md
  - zarr-python:
      - from-zarr-python.md
      - zarr-python-pipeline.md
  - Reference:
      - guarantees.md
      - formats.md
      - codecs.md
      - api.md
      - architecture.md
      - performance.md
      - benchmarks.md

theme:
  name: material
  font: false # the default fonts come from Google's servers
  features: [content.code.copy, navigation.sections]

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
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

hooks: [docs/linked_files.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
