# Each target sets up what it needs. `make help` lists them.

PYTHON ?= python3
ARGS ?=
BIN = .venv/bin

.PHONY: help run test lint tools dashboards bench bench-shifts compare-torch fuzz soak

help: ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

run: .venv/.installed ## serve the demo, or DUMPS=path; ARGS adds flags
	@exec $(BIN)/rollout-exporter $(if $(DUMPS),serve "$(DUMPS)",demo) $(ARGS)

test: tools lint ## lint and run every test; ARGS goes to pytest
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

lint: .venv/.installed-test ## ruff and mypy
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

tools: ## install the programs that the tests use, or name what is missing
	@scripts/install-tools

dashboards: .venv/.installed ## rewrite the dashboards' JSON from grafana/
	$(BIN)/python -m grafana.generate

bench: .venv-bench/.installed ## speed and memory beside the peers; ARGS names some cases
	@scripts/install-tools mtail
	.venv-bench/bin/python -m bench.speed $(ARGS)

bench-shifts: .venv/.installed ## the detector's quality beside three baselines
	$(BIN)/python -m bench.shift_quality $(ARGS)

compare-torch: .venv-bench/.installed ## check the .pt reader against torch.load
	.venv-bench/bin/python -m bench.compare_torch $(ARGS)

fuzz: .venv-fuzz/.installed ## fuzz the pickle and zip readers for ARGS seconds
	.venv-fuzz/bin/python -m bench.fuzz_torch $(ARGS)

soak: .venv/.installed-test ## kill the exporter 200 times while it reads
	$(BIN)/python -m bench.soak $(ARGS)

.venv/.installed: pyproject.toml
	@scripts/install-python "$(PYTHON)" .venv . && touch $@

.venv/.installed-test: pyproject.toml
	@scripts/install-python "$(PYTHON)" .venv '.[test]' && touch $@ .venv/.installed

.venv-%/.installed: pyproject.toml
	@scripts/install-python "$(PYTHON)" .venv-$* '.[$*,test]' && touch $@
