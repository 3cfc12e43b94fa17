#!/bin/sh
# Installs qonnx_ext inside FINN's container. Arguments go to pip.
# No package that is there changes its version, and qonnx is left to FINN, which installs its own at every start.
set -eu
checkout=$(dirname "$0")/..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -m pip list --format=freeze --exclude-editable >"$scratch/pins.txt"
python3 -m pip install --quiet --constraint "$scratch/pins.txt" "$@" 'onnx-ir>=0.1.15,<2'

# A build writes into its source folder, and the checkout may be mounted read-only.
mkdir "$scratch/source"
cp -R "$checkout/pyproject.toml" "$checkout/README.md" "$checkout/qonnx_ext" "$scratch/source"
python3 -m pip install --quiet --no-deps "$@" "$scratch/source"
