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
	$(RUN) -m pip install --no-build-isolation --editable ".[test]"
	mkdir -p build && rm -f build/installed-* && touch $@
