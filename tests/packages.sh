#!/usr/bin/env bash
# A wheel, an sdist and the committed git tree each install and run outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR="$root/target/packages"

cd "$root"
maturin build --quiet --release --out "$scratch"
maturin sdist --out "$scratch"
expected=$(python -c 'import json; print(json.load(open("tests/vectors/expected.json"))["mixed.safetensors"]["tree"]["digest"])')

cd "$scratch"
for package in "$scratch"/*-abi3-*.whl "$scratch"/*.tar.gz "git+file://$root"; do
    python -m venv --clear env
    env/bin/pip install --quiet --no-cache-dir "$package"
    env/bin/rxhash verify "$root/tests/vectors/mixed.safetensors" --against "tree:$expected"
done
