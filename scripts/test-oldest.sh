#!/usr/bin/env bash
# Runs the tests on the oldest Python and dependencies that pyproject.toml admits, with no extra.
# The environment is made on first use, with conda-forge's CPU build of torch, so this needs
# micromamba or conda. Usage: [OLDEST_ENV=folder] scripts/test-oldest.sh [pytest arguments]
set -euo pipefail

environment=${OLDEST_ENV:-${XDG_CACHE_HOME:-$HOME/.cache}/modelhealth/oldest}
cd "$(dirname "$0")/.."

python_version=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
pins=$(sed -n '/^dependencies = \[/,/^\]/s/^ *"\(.*\)>=\(.*\)",$/\1==\2/p' pyproject.toml)

if [[ ! -x $environment/bin/python ]]; then
    installer=$(command -v micromamba || command -v conda) || {
        echo "Install micromamba or conda, or set OLDEST_ENV to a Python $python_version environment." >&2
        exit 2
    }
    "$installer" create -y -q -p "$environment" --override-channels -c conda-forge pip \
        "python=$python_version" "$(sed -n 's/^torch==/pytorch-cpu==/p' <<<"$pins")" \
        "$(grep '^numpy==' <<<"$pins")"
fi

export PATH="$environment/bin:$PATH" OMP_NUM_THREADS=1
python -m pip install -qq -r <(echo "$pins") -e . markdown-it-py pytest-xdist
exec python -m pytest "$@"
