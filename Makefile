PYTHON ?= python3
# PyPI's torch for Linux is a CUDA build of several GB. For a GPU, set this to nothing.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
TORCH := $(shell grep '^torch==' requirements.txt)
KERNELS := $(shell find lfm2_diffusion/backends/int8/native -type f)
QUICK := $(addprefix tests/,backends decoding engine quantization structured text test_settings.py \
	models/test_lfm2.py models/test_nemotron.py web/test_ndjson.py web/test_openai.py)

.PHONY: run test quick lint format space

run: .venv/package
	$(BIN)/lfm2-diffusion serve $(ARGS)

test: .venv/dev node_modules/.package-lock.json
	$(BIN)/pytest $(ARGS)

# No download, no browser and no Node.js.
quick: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(QUICK) --ignore tests/backends/test_other_cpus.py $(ARGS)

lint: .venv/dev node_modules/.package-lock.json
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent check

format: .venv/dev node_modules/.package-lock.json
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	npm run --silent format

# The last commit, without its history: the Hub refuses a git push that holds the adapter.
space: .venv/package
	$(if $(SPACE),,$(error Name the Space: make space SPACE=owner/name))
	tree=$$(mktemp -d) && trap 'rm -r "$$tree"' EXIT && git archive HEAD | tar -xC "$$tree" && test -f "$$tree/Dockerfile" \
		&& $(BIN)/hf upload '$(SPACE)' "$$tree" . --repo-type space --delete 'lfm2_diffusion/*' $(ARGS)

.venv/torch: requirements.txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("This needs a Python from 3.11 to 3.14, which $(TORCH) is built for: name one, as in make run PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(PIP) --quiet --no-deps --retries 1 --index-url $(TORCH_INDEX) $(TORCH) ||) $(PIP) --no-deps $(TORCH)
	@touch $@

.venv/package: .venv/torch pyproject.toml setup.py $(KERNELS)
	$(PIP) --requirement requirements.txt --editable .
	@touch $@

.venv/dev: .venv/torch pyproject.toml setup.py $(KERNELS)
	$(PIP) --requirement requirements.txt --editable '.[dev]'
	@touch $@ .venv/package

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund
