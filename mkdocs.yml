site_name: kvpop
site_description: Run a language model inside a KV cache of fixed size.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - How to:
      - how-to/choose-a-budget.md
      - how-to/many-questions.md
      - how-to/serve-an-agent.md
      - how-to/several-gpus.md
      - how-to/write-a-scorer.md
      - how-to/reproduce-the-papers.md
  - Topics: [generation.md, serving.md, training.md, data.md, evaluation.md, tasks.md]
  - Measurements: [results.md, speed.md]
  - Inside: [method.md, architecture.md]
  - Reference: [reference/python.md, reference/commands.md, reference/config.md, reference/families.md]
