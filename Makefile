# Each target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The extras of pyproject.toml that `make test` and `make lint` install.
EXTRAS ?= dev
# Installed before the project. With a GPU, pip picks the torch; without one, it is the release that CI tests.
PINS ?= $(if $(shell command -v nvidia-smi),,torch==2.13.0)

# TorchRec asks for FBGEMM's build for CUDA. So that extra is installed by hand, with the CPU's build for torch 2.13.
TORCHREC := torchrec==1.9.2
TORCHREC_NEEDS := fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 pyre-extensions tqdm
COMMA := ,

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
# What installs the extras, once pip has installed the pins.
INSTALL ?= $(PIP)

.PHONY: demo install postgres test test-all lint

demo: $(VENV)/installed
	$(BIN)/silvergrace demo --out demo

install: $(VENV)/installed-$(EXTRAS)

# glibc keeps what is freed, as the tests would only ask the system for it again.
MALLOC := GLIBC_TUNABLES=glibc.malloc.tcache_count=2048:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
# The workers fill the cores, so more threads would only spin. Reordered, the files with a few long tests would come last.
PYTEST := $(MALLOC) OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -ra

# The tests of replicas start a server of their own, from these programs.
postgres:
	@command -v initdb > /dev/null || ls /usr/lib/postgresql/*/bin/initdb > /dev/null 2>&1 || { \
	  as_root=$$([ "$$(id -u)" = 0 ] || echo sudo); $$as_root apt-get update && \
	  $$as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends postgresql; } || \
	  echo "Install PostgreSQL and put initdb in the PATH, or the tests that need it will fail."

test: install postgres
	$(PYTEST) -m "not slow"

test-all: install postgres
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(if $(PINS),$(PIP) $(PINS))
	$(PIP) --editable .
	touch $@

$(VENV)/installed-$(EXTRAS): pyproject.toml | $(BIN)/pip
	$(if $(PINS),$(PIP) $(PINS))
	$(INSTALL) --editable '.[$(subst $(COMMA)torchrec,,$(EXTRAS))]'
	$(if $(findstring torchrec,$(EXTRAS)),$(INSTALL) $(TORCHREC_NEEDS) && $(INSTALL) --no-deps $(TORCHREC))
	touch $@
