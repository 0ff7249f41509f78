name: Model health

on:
  pull_request:

permissions:
  contents: read

jobs:
  modelhealth:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the models also run at the merge base
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: |
          if [ -f requirements.txt ]; then python -m pip install -r requirements.txt; fi
          # INSTALL
          # pytest-modelhealth is not on PyPI, so it is never installed by its name alone.
          python -c "import pytest_modelhealth" || { echo "Add 'pytest-modelhealth @ git+URL' to requirements.txt."; exit 1; }
      - name: Check the models
        run: python -m pytest --modelhealth -m model_health --modelhealth-against="origin/$GITHUB_BASE_REF"
