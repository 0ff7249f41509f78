#!/usr/bin/env bash
# Sets up, then runs the project's tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh dev
bin=$(cd "${VENV:-.venv}/bin" && pwd)
# The models are tiny, so processes help and threads do not.
PATH="$bin:$PATH" OMP_NUM_THREADS=1 exec "$bin/python" -m pytest -n 2 --dist loadfile "$@"
