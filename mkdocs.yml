site_name: Terrazzo
site_description: A Python kernel language, and low-precision LLM operators written in it

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.tilde: {subscript: false}
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}  # overloads declare them
            heading_level: 3
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/1-vector-add.md
      - tutorial/2-softmax.md
      - tutorial/3-matmul.md
      - tutorial/4-fp8-gemm.md
      - tutorial/5-simulate.md
      - tutorial/6-compile.md
      - tutorial/7-operator.md
      - tutorial/8-ship.md
  - Guides:
      - Models:
          - guides/serve.md
          - guides/engine.md
          - guides/run-a-model.md
          - guides/quantize-a-checkpoint.md
          - guides/distributed.md
      - Frameworks:
          - guides/pytorch.md
          - guides/tensorflow.md
      - Kernels:
          - guides/from-triton.md
          - guides/write-gpu-kernels.md
          - guides/warp-specialization.md
          - guides/standard-kernels.md
          - guides/debug-a-kernel.md
          - guides/autotuning.md
          - guides/declare-an-operator.md
          - guides/streams.md
          - guides/ship-a-bundle.md
      - GPUs:
          - guides/run-on-a-gpu.md
          - guides/compile-for-gpus.md
          - guides/check-a-binary.md
          - guides/emulate-a-binary.md
          - guides/estimate-time.md
          - guides/gpu-check.md
  - Reference:
      - reference/language.md
      - reference/layouts.md
      - reference/runtime.md
      - reference/targets.md
      - reference/limits.md
      - reference/schemes.md
      - Operators:
          - reference/operators/index.md
          - reference/operators/gemm.md
          - reference/operators/moe.md
          - reference/operators/mla.md
          - reference/operators/layers.md
          - reference/operators/recurrent.md
          - reference/operators/sampling.md
          - reference/compat.md
      - reference/architectures.md
      - reference/checkpoints.md
      - reference/bundles.md
      - reference/cli.md
      - reference/server.md
      - reference/glossary.md
      - Python API:
          - reference/api/language.md
          - reference/api/runtime.md
          - reference/api/ops.md
          - reference/api/engine.md
          - reference/api/formats.md
          - reference/api/layout.md
          - reference/api/verify.md
          - reference/api/integrations.md
  - Internals:
      - internals/architecture.md
      - internals/compiler.md
      - internals/backends.md
      - internals/host-runtime.md
      - internals/operators.md
      - internals/engine.md
      - internals/verifiers.md
  - benchmarks.md
