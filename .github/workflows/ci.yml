name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"  # for the Colab test
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: bash .ci/run
