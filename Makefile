PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin

.PHONY: setup demo test lint peers benchmark

setup: .venv/.installed

.venv/.plain: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@echo 'Compiling the kernels, by way of the demo.'
	$(BIN)/lowcross demo --quiet --out .venv/demo >/dev/null
	touch $@ .venv/.plain

demo: .venv/.plain
	$(BIN)/lowcross demo

test: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The peers get an environment of their own. TorchRec's own requirements ask for the GPU build of FBGEMM.
FBGEMM ?= fbgemm-gpu-cpu

peers: .venv-peers/.installed

.venv-peers/.installed: pyproject.toml constraints.txt benchmarks/requirements.txt
	test -x $(PEERS)/pip || $(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet --constraint constraints.txt --editable '.[onnx,serve]' -r benchmarks/requirements.txt
	$(PEERS)/pip install --quiet --no-deps torchrec==1.8.0 '$(FBGEMM)==1.8.*'
	touch $@

benchmark: peers
	$(PEERS)/python benchmarks/training.py $(FLAGS)
	$(PEERS)/python benchmarks/layer.py $(FLAGS)
