#!/bin/sh
# Installs qonnx_ext inside FINN's container. Arguments go to pip.
# No package that is there changes its version, and qonnx is left to FINN, which installs its own at every start.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# A build writes into its source folder, and the checkout may be mounted read-only.
mkdir "$scratch/source"
cp -R "$checkout/pyproject.toml" "$checkout/README.md" "$checkout/qonnx_ext" "$scratch/source"

# Ubuntu 22.04's setuptools cannot read pyproject.toml, and leaks into its pip's isolated builds, which then make an
# empty package. So the wheel is built with tools of our own, and with -S, which hides all installed packages.
python3 -m pip install --quiet "$@" --no-user --no-warn-conflicts --target "$scratch/tools" 'setuptools>=70.1' tomli
PYTHONPATH=$scratch/tools python3 -S - "$scratch/source" >"$scratch/build.log" 2>&1 <<'END' || { cat "$scratch/build.log" >&2; exit 1; }
import os, pathlib, re, setuptools.build_meta, sys, tomli

os.chdir(sys.argv[1])
needed = tomli.loads(pathlib.Path("pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
pathlib.Path("../needed.txt").write_text("\n".join(line for line in needed if not re.match(r"qonnx\b", line)))
setuptools.build_meta.build_wheel("../dist")
END

python3 -m pip list --format=freeze --exclude-editable >"$scratch/pins.txt"
python3 -m pip install --quiet --constraint "$scratch/pins.txt" --requirement "$scratch/needed.txt" "$@"
python3 -m pip install --quiet --no-deps --force-reinstall "$@" "$scratch"/dist/*.whl

# While an image is built there is no qonnx yet, which all but the top of the package needs.
cd "$scratch"
python3 - <<'END'
import importlib.util, qonnx_ext

if importlib.util.find_spec("qonnx"):
    from qonnx_ext import *
END
