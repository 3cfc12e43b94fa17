PYTHON ?= python3
UV := .venv/bin/uv pip install --quiet
PYTEST := -m pytest --numprocesses 2 --quiet
COVERAGE ?=
VERILATOR_VERSION := 5.052
HLS4ML_VERSION := 1.3.1

.PHONY: demo test test-hardware lint bench

demo: .venv-finn/ready
	.venv-finn/bin/qonnx-ext build examples/digits.onnx -o build/digits --fps max --input-quant UINT8:1/16 \
		--inputs examples/digits_test.npz

test: .venv/ready .venv-finn/ready
	.venv/bin/python $(PYTEST) $(COVERAGE) -m "not finn"
	.venv-finn/bin/python $(PYTEST) $(COVERAGE) -m "(finn or also_with_finn) and not hardware"

test-hardware: .venv-finn/ready build/verilator/ready-$(VERILATOR_VERSION) build/hls4ml/ready-$(HLS4ML_VERSION)
	@command -v g++ >/dev/null || { echo "test-hardware needs g++, such as Debian's package of that name" >&2; exit 1; }
	.venv-finn/bin/python $(PYTEST) -m hardware

lint: .venv/ready
	$(UV) --python .venv --requirement requirements/lint.txt
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv-finn/ready
	mkdir -p build
	$(UV) --python .venv-finn matplotlib
	.venv-finn/bin/python -m benchmarks.speed --plot build/time_against_nodes.png
	.venv-finn/bin/python -m benchmarks.builds
	.venv-finn/bin/python -m benchmarks.timing
	.venv-finn/bin/python -m benchmarks.search
	.venv-finn/bin/python -m benchmarks.fit_resources
	.venv-finn/bin/python -m benchmarks.encoder

# The newest dependencies, as `pip install .` gives them.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv
	$(UV) --python .venv --compile-bytecode --editable '.[test]'
	touch $@

# finn-plus pins its own versions of onnx and numpy.
.venv-finn/ready: .venv/ready requirements/finn.txt requirements/finn-excludes.txt
	$(PYTHON) -m venv .venv-finn
	$(UV) --python .venv-finn --compile-bytecode --excludes requirements/finn-excludes.txt \
		--requirement requirements/finn.txt --editable '.[test]'
	touch $@

# Debian 12's verilator cannot read FINN's MVU.
build/verilator/ready-$(VERILATOR_VERSION):
	@command -v micromamba >/dev/null || { echo "test-hardware needs micromamba, to install verilator" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge \
		verilator=$(VERILATOR_VERSION)
	touch $@

# Only for the ap_int.h that it ships.
build/hls4ml/ready-$(HLS4ML_VERSION): | .venv/ready
	$(UV) --python .venv --target $(@D) --no-deps hls4ml==$(HLS4ML_VERSION)
	touch $@
