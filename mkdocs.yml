site_name: gpuviz
site_description: A live, per-allocation memory and collectives profiler for PyTorch
site_dir: build/site
strict: true
exclude_docs: "*.py"
extra_css: [site.css]

theme:
  name: material
  font: false # The default fonts come from a CDN.
  features: [content.code.copy, navigation.sections, search.highlight, toc.integrate]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, {toc: {permalink: true}}]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Guide:
      - guide/first-look.md
      - guide/full.md
      - guide/out-of-memory.md
      - guide/memory-grows.md
      - guide/idle.md
      - guide/ranks.md
      - guide/cluster.md
  - Reference:
      - reference/usage.md
      - reference/api.md
      - reference/findings.md
      - reference/variables.md
      - reference/predictions.md
      - reference/trials.md
      - reference/host.md
      - reference/steps.md
      - reference/transfers.md
      - reference/collectives.md
      - reference/ranks.md
      - reference/clusters.md
      - reference/integrations.md
      - reference/files.md
      - reference/machines.md
      - reference/process.md
      - reference/performance.md
      - reference/glossary.md
  - Internals:
      - reference/architecture.md
      - reference/format.md
