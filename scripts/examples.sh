#!/usr/bin/env bash
# Sets up, then runs `pytest --modelhealth` on the examples. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh
exec "${VENV:-.venv}/bin/python" -m pytest --modelhealth "${@:-examples}"
