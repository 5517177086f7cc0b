PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint install benchmark peers

train test lint install:
	$(PYTHON) tasks.py $@

benchmark: install
	$(BIN)/python -m benchmarks.speed

peers: $(foreach name,peers rltools rejax,.venv/benchmarks/$(name)/.installed)
	.venv/benchmarks/peers/bin/python -m benchmarks.components.torchrl_extension
	$(BIN)/python -m benchmarks.speed --build

.venv/benchmarks/%/.installed: benchmarks/requirements-%.txt | install
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@
