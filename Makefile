PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint benchmark peers

train: .venv/.trains
	$(BIN)/python rl_trainer.py --config_file=configs/ppo_acrobot.gin --train_batch_size=32 --output_dir=runs/ppo_acrobot --alsologtostderr

test: .venv/.tests
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.tests
	$(BIN)/python -m benchmarks.speed

peers: $(foreach name,peers rltools rejax,.venv/benchmarks/$(name)/.installed)
	.venv/benchmarks/peers/bin/python -m benchmarks.components.torchrl_extension
	$(BIN)/python -m benchmarks.speed --build

.venv/.trains: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/.tests: .venv/.trains requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

.venv/benchmarks/%/.installed: benchmarks/requirements-%.txt | .venv/.tests
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@
