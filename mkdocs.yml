site_name: tuned-kernels
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels, db]
          options:
            # Many ops are made by a function, so their signatures are known only at run time.
            force_inspection: true
            filters: ["!^_"]
            show_source: false
            show_bases: false
            show_root_toc_entry: false
            members_order: alphabetical

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guide/setup.md
      - guide/checking.md
      - guide/judging.md
      - Your own CUDA: guide/cuda.md
      - guide/tuning.md
      - guide/tunables.md
      - guide/moving.md
      - guide/database.md
      - guide/patching.md
      - guide/models.md
      - guide/diagnostics.md
  - Reference:
      - reference/operations.md
      - reference/float8.md
      - reference/bounds.md
      - reference/commands.md
      - reference/formats.md
      - reference/environment.md
      - reference/limits.md
      - reference/glossary.md
  - Families of ops:
      - reference/ops/elementwise.md
      - reference/ops/fft.md
      - reference/ops/indexing.md
      - reference/ops/layout.md
      - reference/ops/linalg.md
      - reference/ops/products.md
      - reference/ops/random.md
      - reference/ops/reduce.md
      - reference/ops/rows.md
      - reference/ops/scan.md
      - reference/ops/sorting.md
      - reference/ops/sparse.md
      - reference/ops/special.md
      - reference/ops/statistics.md
  - API:
      - reference/api/conformance.md
      - reference/api/kernels.md
      - reference/api/namespaces.md
  - Internals:
      - internals/architecture.md
      - internals/checker-and-tuner.md
      - internals/adding-an-operation.md
      - internals/releasing.md
  - Results:
      - results/benchmarks.md
      - results/models.md
      - results/public-kernels.md
