# Both targets use the active environment if it has PyTorch, and otherwise create .venv.
PYTHON ?= python3
ifneq ($(shell $(PYTHON) -c "import torch" 2>/dev/null && echo found),found)
  ENVIRONMENT := .venv/ready
  RUN := PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python
else
  RUN := $(PYTHON)
endif

# Names the environment, so that a change of Python or PyTorch installs again.
TARGET := $(shell $(PYTHON) -c "import sys, torch; print(sys.prefix, torch.__version__)" \
	2>/dev/null | cksum | cut -d' ' -f1)
INSTALLED := build/installed-$(TARGET)

# pip hides a build's output, and ninja prints whole command lines. This keeps "[3/30] csrc/...".
PROGRESS := sed -nuE -e 's|^ *(\[[0-9]+/[0-9]+\]) .* -c .*/(csrc/[^ ]+) -o .*|\1 \2|p' \
	-e '/^ *(sjlt: |Collecting |Successfully installed )/p'
LOG := build/install.log
SHELL := bash

.PHONY: demo test

demo: $(INSTALLED)
	$(RUN) examples/digits.py

test: $(INSTALLED)
	$(RUN) -m pytest

.venv/ready:
	$(PYTHON) -m venv .venv
	$(RUN) -m pip install torch
	touch $@

$(INSTALLED): $(ENVIRONMENT) setup.py pyproject.toml $(shell find csrc -type f)
	$(RUN) -m pip install numpy "setuptools>=70.1" ninja
	@mkdir -p build
	@echo "Compiling sjlt, which takes minutes. The whole output goes to $(LOG)."
	@set -o pipefail; $(RUN) -m pip install --verbose --no-build-isolation --editable ".[test]" 2>&1 \
		| tee $(LOG) | $(PROGRESS) || { cat $(LOG); exit 1; }
	@rm -f build/installed-* && touch $@
