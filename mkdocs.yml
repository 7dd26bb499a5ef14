# `make docs` builds the manual into build/site.
site_name: points-kernels
site_dir: build/site
hooks: [tools/site_files.py]
use_directory_urls: false  # so that the site also opens from disk
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site fetches nothing
  icon:
    logo: material/dots-hexagon
  features: [navigation.footer, navigation.sections, toc.follow]
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

nav:
  - Home: README.md
  - Guides:
      - docs/install.md
      - docs/points.md
      - docs/sparse.md
      - docs/boxes.md
      - docs/reading-scans.md
      - docs/training.md
      - docs/labelling.md
      - docs/cuda.md
      - docs/deployment.md
  - Drop-in layers:
      - Overview: docs/migration/README.md
      - Without a GPU: docs/migration/without-a-gpu.md
      - Libraries:
          - chamfer: docs/migration/chamfer.md
          - emd: docs/migration/emd.md
          - flash-attn: docs/migration/flash-attn.md
          - KNN_CUDA: docs/migration/knn-cuda.md
          - KPConv: docs/migration/kpconv.md
          - MinkowskiEngine: docs/migration/minkowski-engine.md
          - mmcv and mmdetection3d: docs/migration/mmcv.md
          - OpenPCDet: docs/migration/openpcdet.md
          - PointGroup: docs/migration/pointgroup-ops.md
          - pointnet2_ops: docs/migration/pointnet2-ops.md
          - pointops: docs/migration/pointops.md
          - PVCNN: docs/migration/pvcnn.md
          - PyG: docs/migration/pyg.md
          - PyTorch3D: docs/migration/pytorch3d.md
          - spconv: docs/migration/spconv.md
          - spconv 1.x: docs/migration/spconv-legacy.md
          - torch-points-kernels: docs/migration/torch-points-kernels.md
          - torchsparse: docs/migration/torchsparse.md
      - Converting weights: docs/migration/native-weights.md
  - Reference:
      - API reference: docs/api.md
      - docs/command-line.md
      - docs/conventions.md
      - docs/limits.md
      - docs/performance.md
      - docs/troubleshooting.md
      - CHANGELOG.md
  - For maintainers:
      - CONTRIBUTING.md
      - Internals:
          - docs/internals/architecture.md
          - docs/internals/kernel-maps.md
          - docs/internals/cuda.md
          - docs/internals/cuda-convolution.md
          - test/emulator/README.md
