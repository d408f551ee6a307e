#!/usr/bin/env bash
# Builds the packages, and uses them as a new user would: in fresh environments, outside the checkout.
# The install from git takes the last commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

install() {
    "$python" -m venv "$1"
    "$1/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" "$2"
}

echo "== Building the source package, and the wheel from it"
"$python" -m build --outdir dist "$root" >build.log
wheel=$(echo "$scratch"/dist/*.whl)
"$python" -m zipfile --list "$wheel" | grep torchrelay/py.typed >/dev/null

"$python" - <<'PYTHON'
import torch
from torchrelay import torch7

layer = torch.nn.Linear(4, 3)
torch.save({"model": torch.nn.DataParallel(layer).state_dict(), "epoch": 3}, "pytorch.pt")
torch7.save("lua.t7", torch7.Object("nn.Linear", {name: value.numpy() for name, value in layer.state_dict().items()}))
PYTHON

install wheel "$wheel"
install git "git+file://$root"
for environment in wheel git; do
    echo "== Installed from $environment, without torch"
    "$environment/bin/python" -c "import importlib.util; assert importlib.util.find_spec('torch') is None"
    command=$environment/bin/torchrelay
    "$command" --version
    "$environment/bin/python" -m torchrelay --help | grep Examples >/dev/null
    _TORCHRELAY_COMPLETE=bash_complete COMP_WORDS="torchrelay ins" COMP_CWORD=1 "$command" | grep inspect >/dev/null
    for file in pytorch.pt lua.t7; do
        "$command" inspect --check "$file" >/dev/null
        "$command" release --force "$file"
    done
    "$command" diff pytorch_release.safetensors lua_release.t7
done

echo "== With the torch extra"
wheel/bin/python -m pip install --quiet --constraint "$root/constraints.txt" "${wheel}[torch]" scikit-learn
cp "$root"/examples/{digits,train_digits}.py .
wheel/bin/python train_digits.py
