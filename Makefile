PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
LOWEST := .venv-lowest/bin
pytest = OMP_WAIT_POLICY=passive $(1)/pytest --numprocesses 2 --dist worksteal

.PHONY: setup demo test lowest lint peers benchmark gpu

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
	$(call pytest,$(BIN))

# The same tests on the lowest versions that the package admits: each >= of pyproject.toml becomes ==.
lowest: .venv-lowest/.installed
	$(call pytest,$(LOWEST))

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | tr '>' '=' > .venv-lowest/constraints.txt
	$(LOWEST)/pip install --quiet --constraint .venv-lowest/constraints.txt --editable '.[dev]'
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The peers get an environment of their own. TorchRec's own requirements ask for the GPU build of FBGEMM.
FBGEMM ?= fbgemm-gpu-cpu

peers: .venv-peers/.installed

.venv-peers/.installed: pyproject.toml constraints.txt benchmarks/requirements.txt
	test -x $(PEERS)/pip || $(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet --constraint constraints.txt --editable '.[onnx,serve,redis,text]' -r benchmarks/requirements.txt
	$(PEERS)/pip install --quiet --no-deps torchrec==1.8.0 '$(FBGEMM)==1.8.*'
	touch $@

benchmark: peers
	$(PEERS)/python benchmarks/training.py $(FLAGS)
	$(PEERS)/python benchmarks/layer.py $(FLAGS)

# GPU_PYTHON may name a Python that has the requirements already. The benchmark prefers the peers' Python.
gpu: $(if $(GPU_PYTHON),,setup)
	$(or $(GPU_PYTHON),$(BIN)/python) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "PyTorch sees no GPU.")'
	PYTHONPATH=src $(or $(GPU_PYTHON),$(BIN)/python) -m pytest -m gpu tests/kernels tests/network tests/nn tests/training
	PYTHONPATH=src $(or $(GPU_PYTHON),$(wildcard $(PEERS)/python),$(BIN)/python) benchmarks/gpu.py
