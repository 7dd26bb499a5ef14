name: nightly

# A failure here gives notice of a change in torch's next release.
on:
  schedule:
    - cron: "17 5 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  torch-nightly:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: env -u CI make matrix TORCH_VERSIONS=nightly
        env:
          NIGHTLY_INDEX: https://download.pytorch.org/whl/nightly/cpu
          PYTEST_ADDOPTS: -m 'not slow'
