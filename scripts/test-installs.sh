#!/usr/bin/env bash
# Installs the last commit three ways, each in a fresh venv outside the checkout, and uses it as a
# new user would. Usage: [PYTHON=python3] [TORCH=torch==2.13.0] scripts/test-installs.sh [WAY...]
# The ways are wheel, sdist (with no C compiler) and git. The default is all three.
set -euo pipefail

python=${PYTHON:-python3}
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE MODELHEALTH_KERNEL
export OMP_NUM_THREADS=1

install() { python -m pip install -qq --no-cache-dir --no-compile "$@"; }

# Runs a command that must exit with a status and print a text. Shows its output if it does not.
expect() {
    local wanted=$1 text=$2 status=0 output
    shift 2
    output=$("$@" 2>&1) || status=$?
    if [[ $status != "$wanted" || $output != *"$text"* ]]; then
        echo "$output"
        echo "FAILED: $* gave status $status; expected $wanted and the text '$text'." >&2
        exit 1
    fi
    echo "ok: $*"
}

prepare() (
    git clone -q "$root" source
    "$python" -m venv tools
    source tools/bin/activate
    install build
    # This builds the wheel from the sdist, so a file that the sdist lacks shows in both.
    expect 0 "Successfully built" python -m build --outdir dist source
    # torch is most of an install's time and size, so the three venvs see one copy of it.
    install --target torch "${TORCH:-torch==2.13.0}"
)

try() (
    "$python" -m venv "$1/venv"
    source "$1/venv/bin/activate"
    echo "$scratch/torch" >"$(python -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
    statistics="C kernel ("
    case $1 in
    wheel) install dist/*.whl ;;
    sdist)
        CC=no-such-compiler install dist/*.tar.gz
        statistics="torch (the C kernel is not built)"
        ;;
    git) install "git+file://$scratch/source" ;;
    *) echo "Unknown way '$1': use wheel, sdist or git." >&2 && exit 2 ;;
    esac
    expect 0 "No broken requirements" python -m pip check
    expect 0 "complete, with no extra" python "$root/scripts/check_install.py" "$scratch/source"

    cp -r source/examples "$1/examples"
    mkdir "$1/new"
    cd "$1"
    expect 0 "statistics by $statistics" pytest --modelhealth examples --modelhealth-report=a.html
    expect 0 "test_gpt_is_healthy" cat a.html
    expect 1 "loss-misuse" modelhealth run -- python examples/stacks/script/train.py --softmax-twice
    cd new
    expect 0 "Wrote" modelhealth init
    expect 0 "1 passed" pytest --modelhealth
)

prepare
[[ $# -gt 0 ]] || set -- wheel sdist git
running=()
for way in "$@"; do
    (try "$way" 2>&1 | while IFS= read -r line; do echo "$way: $line"; done) &
    running+=($!)
done
failed=0
for job in "${running[@]}"; do wait "$job" || failed=1; done
[[ $failed == 0 ]] || exit 1
echo "Every install works."
