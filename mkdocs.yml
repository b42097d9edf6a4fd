site_name: fastsb
site_description: Neural networks that infer their own size, made fast
site_dir: build/site
use_directory_urls: false # so that the built site opens from disk
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - toc: { permalink: true, toc_depth: 2 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/defaults.py]
            filters:
              - "!^_"
              # What fastsb's own packages call on a layer, its sticks and a table.
              - "!^(lr_multipliers|draw_prefixes|open|set_objective)$"
              - "!^(has_points|days|find|numbers|stored_as|texts|zoned)$"
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
            # One entry may describe several arguments.
            docstring_options: { warnings: false }

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/layers.md
      - guides/routes.md
      - guides/tables.md
      - guides/shrink.md
      - guides/gpu.md
      - guides/platforms.md
      - guides/deploy.md
      - guides/reproduce.md
      - guides/research.md
  - Reference:
      - reference/fastsb.md
      - reference/nn.md
      - reference/models.md
      - reference/training.md
      - reference/estimators.md
      - reference/compression.md
      - reference/functional.md
      - reference/tabular.md
      - reference/datasets.md
      - reference/commands.md
      - reference/table-files.md
  - Results:
      - results/speed.md
      - results/depth.md
      - results/estimators.md
      - results/compression.md
      - results/reproduction.md
  - How it works:
      - how-it-works/depth.md
      - how-it-works/loaders.md
      - how-it-works/pruning.md
      - how-it-works/estimators.md
      - how-it-works/architecture.md
      - how-it-works/formats.md
  - CONTRIBUTING.md
  - changelog.md
