name: Model health

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  modelhealth:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m pip install pytest-modelhealth
          if [ -f requirements.txt ]; then python -m pip install -r requirements.txt; fi
          if [ -f setup.py ] || grep -qs '^\[project\]' pyproject.toml; then python -m pip install -e .; fi
      - name: Check the models
        run: python -m pytest --modelhealth -m model_health
