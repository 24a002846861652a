site_name: Tilewright
strict: true
use_directory_urls: false # so that the site can be read from the disk

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_", "^__(call|getitem)__$"]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            heading_level: 1

nav:
  - index.md
  - Using it:
      - language.md
      - operators.md
      - custom-operators.md
      - gradients.md
      - schedules.md
      - low-precision.md
      - kernels.md
      - jit.md
      - pytorch.md
      - gpu.md
      - tuning.md
      - clusters.md
      - networks.md
      - cache.md
      - sizes.md
      - state.md
      - control-flow.md
      - onnx-operators.md
      - export.md
      - porting-from-tvm.md
      - benchmarks.md
  - Inside it:
      - architecture.md
      - extending.md
      - testing.md
      - glossary.md
      - reading.md
  - API reference:
      - te: api/te.md
      - te.ops: api/ops.md
      - schedules: api/schedules.md
      - targets: api/targets.md
      - tuner: api/tuner.md
      - tuner.onnx_backend: api/onnx-backend.md
      - tuner.torch_backend: api/torch-backend.md
