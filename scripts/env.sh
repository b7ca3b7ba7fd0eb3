# Sourced by the other scripts. Makes a virtual environment under .venv/ with torch, the
# development tools and fastfx built in place, activates it, and moves to the repository's root.
#
#   TORCH   the release of torch (default 2.13.0), or "none" to go without
#   PYTHON  the interpreter (default python3)

cd "$(dirname "${BASH_SOURCE[0]}")/.."
TORCH=${TORCH:-2.13.0}
PYTHON=${PYTHON:-python3}
venv=$PWD/.venv/$("$PYTHON" -c 'import sys; print(sys.implementation.cache_tag)')-torch-$TORCH

[ -f "$venv/bin/activate" ] || "$PYTHON" -m venv "$venv"
source "$venv/bin/activate"

if ! cmp -s pyproject.toml "$venv/installed.toml"; then
    echo "Installing into $venv and compiling fastfx: this takes a few minutes, once." >&2
    [ "$TORCH" = none ] || python -m pip install --quiet "torch==$TORCH"
    python -m pip install --quiet --editable ".[dev]"
    if [ "$TORCH" = 2.13.0 ]; then
        # ExecuTorch is built for this torch. Lowering needs few of its many dependencies.
        python -m pip install --quiet --no-deps executorch==1.4.1 torchao==0.18.0 ruamel.yaml
    elif [ "$TORCH" != none ]; then
        # timm needs torchvision, which has no build for the CPU-only torch 2.13.0.
        python -m pip install --quiet timm "torch==$TORCH"
    fi
    cp pyproject.toml "$venv/installed.toml"
elif [ -n "$(find fastfx setup.py \( -name '*.pyx' -o -name '*.pxd' -o -name setup.py \) \
    -newer "$venv/installed.toml" -print -quit)" ]; then
    python setup.py --quiet build_ext --inplace
    touch "$venv/installed.toml"
fi
