#!/usr/bin/env bash
# Builds the packages, and uses them as a new user would: in a fresh environment, outside the checkout.
# The install from git takes the last commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${1:-$root/.venv/bin/python}  # one with the dev extra
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

echo "== Building the source package, and the wheel from it"
"$python" -m build --outdir dist "$root" >build.log
wheel=$(echo "$scratch"/dist/*.whl)
"$python" -m zipfile --list "$wheel" | grep torchrelay/py.typed >/dev/null

mkdir inputs
cp "$root"/examples/{digits,train_digits}.py "$root/scripts/try_extra.py" inputs
"$python" - <<'PYTHON'
import torch
from torchrelay import torch7

layer = torch.nn.Linear(4, 3)
torch.save({"model": torch.nn.DataParallel(layer).state_dict(), "epoch": 3}, "inputs/pytorch.pt")
torch7.save("inputs/lua.t7", torch7.Object("nn.Linear", {k: value.numpy() for k, value in layer.state_dict().items()}))
PYTHON
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export PIP_DISABLE_PIP_VERSION_CHECK=1

install() {
    pip install --quiet --no-compile --constraint "$root/constraints.txt" "$1"
}

try_commands() {
    python -c "import importlib.util; assert importlib.util.find_spec('torch') is None"
    torchrelay --version
    python -m torchrelay --help | grep Examples >/dev/null
    _TORCHRELAY_COMPLETE=bash_complete COMP_WORDS="torchrelay ins" COMP_CWORD=1 torchrelay | grep inspect >/dev/null
    for file in pytorch.pt lua.t7; do
        torchrelay inspect --check "$file" >/dev/null
        torchrelay release "$file"
    done
    torchrelay diff pytorch_release.safetensors lua_release.t7
}

# One environment serves both origins, so that torch is installed once.
cd inputs
"$python" -m venv environment
PATH=$PWD/environment/bin:$PATH
urls=("file://$wheel" "git+file://localhost$root")  # Older versions of pip want a host in the second.

for extra in "" torch softmax onnx transformers lightning examples; do
    for url in "${urls[@]}"; do
        echo "== From ${url%%:*}, with the extra '$extra'"
        pip uninstall --quiet --yes torchrelay 2>/dev/null
        install "torchrelay${extra:+[$extra]} @ $url"
        rm -rf work && mkdir work && cp ./*.{py,pt,t7} work
        (cd work && if [ -z "$extra" ]; then try_commands; else python try_extra.py "$extra"; fi)
    done
    # Go back to the torch extra's packages, so that no extra can lean on what another has installed.
    [ -n "$extra" ] || continue
    pip list --format=freeze | cut -d= -f1 >"$extra.txt"
    grep -vxFf torch.txt "$extra.txt" >added.txt || continue
    pip uninstall --quiet --yes --requirement added.txt
done
echo "== All passed"
