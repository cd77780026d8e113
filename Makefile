PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the set-up and CI use.
TORCH := torch==2.16.0

.PHONY: setup demo test lint site wheel claims claims-long mutate benchmark cuda

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[test,lint,docs]"
	touch $@

demo: setup
	$(BIN)/python inference/demo.py

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --dist worksteal

site: setup
	$(BIN)/mkdocs build --strict --quiet

wheel: setup
	.ci/wheel $(BIN)/python

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

claims: setup
	$(BIN)/python -m pytest derivations --quiet --claims

claims-long: setup
	PROFILE=long $(BIN)/python -m pytest derivations --quiet --claims

mutate: setup
	$(BIN)/python -m pip install --quiet --editable ".[mutation]"
	$(BIN)/python derivations/mutate.py

benchmark: setup
	$(BIN)/python -m benchmarks.speed

# With the Python in use and no set-up, so that it needs no network.
cuda:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'there is no GPU'"
	$(PYTHON) -m pytest tests/test_cuda.py tests/test_devices.py -k cuda
	$(PYTHON) -m benchmarks.speed vae diffusion --device cuda
