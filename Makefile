# Each target sets up what it needs. `make help` lists them.

PYTHON ?= python3
ARGS ?=
BIN = .venv/bin
PROMETHEUS3 ?= build/prometheus3/usr/bin
# The tests start hundreds of processes, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help run test test-prometheus3 lint tools lock dashboards preview
.PHONY: bench bench-shifts check-hack check-inspect check-trl compare-torch fuzz soak histories

help: ## list these targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 18

run: .venv/.installed ## serve the demo, or DUMPS=path; ARGS adds flags
	@exec $(BIN)/rollout-exporter $(if $(DUMPS),serve "$(DUMPS)",demo) $(ARGS)

test: tools lint ## lint and run every test; ARGS goes to pytest
	$(BIN)/pytest --numprocesses=3 --dist=loadfile $(ARGS)

test-prometheus3: tools .venv/.installed-test $(PROMETHEUS3)/prometheus ## the rule, alert and dashboard tests on Prometheus 3
	"$(PROMETHEUS3)/prometheus" --version | grep '^prometheus, version 3\.'
	PATH="$(abspath $(PROMETHEUS3)):$$PATH" CI=true $(BIN)/pytest tests/alerts tests/metrics \
		tests/grafana/test_live.py tests/stack/test_command.py tests/commands/test_install.py $(ARGS)

lint: .venv/.installed-test ## ruff and mypy
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

tools: ## install the programs that the tests use, or name what is missing
	@scripts/install-tools

lock: .venv/.installed ## pin the image's dependencies in requirements.lock; ARGS=--upgrade renews them
	$(BIN)/pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra all --python-version 3.11 \
		--python-platform linux --no-annotate --custom-compile-command 'make lock' \
		--output-file requirements.lock $(ARGS)

dashboards: .venv/.installed ## rewrite the dashboards' JSON from grafana/
	$(BIN)/python -m grafana.generate

preview: tools dashboards .venv/.installed-test ## draw the dashboards in Chromium, into build/preview
	$(BIN)/python -m tests.grafana.preview build/preview $(ARGS)

bench: .venv-bench/.installed ## speed and memory beside the peers; ARGS names some cases
	@scripts/install-tools mtail
	.venv-bench/bin/python -m bench.speed $(ARGS)

bench-shifts: .venv/.installed ## the quality of the detector, the explanations and the changes
	$(BIN)/python -m bench.explain_quality; missed=$$?; \
		OPENBLAS_NUM_THREADS=1 $(BIN)/python -m bench.changes_quality || missed=1; \
		$(BIN)/python -m bench.shift_quality $(ARGS) && exit $$missed

check-hack: .venv-hack/.installed ## watch distilgpt2 learn to cheat a weak grader, beside a sound one
	nice .venv-hack/bin/python -m bench.live_hack $(ARGS)

check-trl: .venv-trl/.installed ## watch a real, tiny TRL training run
	.venv-trl/bin/python -m bench.live_trl $(ARGS)

check-inspect: .venv-inspect/.installed ## watch a real eval of Inspect, on its mock model
	.venv-inspect/bin/python -m bench.live_inspect $(ARGS)

compare-torch: .venv-bench/.installed ## check the .pt reader against torch.load
	.venv-bench/bin/python -m bench.compare_torch $(ARGS)

fuzz: .venv-fuzz/.installed ## fuzz the pickle and zip readers for ARGS seconds
	.venv-fuzz/bin/python -m bench.fuzz_torch $(ARGS)

soak: .venv/.installed-test ## kill the exporter 200 times while it reads
	$(BIN)/python -m bench.soak $(ARGS)

histories: .venv/.installed-test ## check 2,000 random histories of dumps against an independent count
	HISTORIES=2000 $(BIN)/pytest --numprocesses=auto --quiet tests/ledger/test_model.py $(ARGS)

build/prometheus3/usr/bin/prometheus:
	scripts/install-prometheus3 build/prometheus3

.venv/.installed: pyproject.toml
	@scripts/install-python "$(PYTHON)" .venv . && touch $@

.venv/.installed-test: pyproject.toml
	@scripts/install-python "$(PYTHON)" .venv '.[test]' && touch $@ .venv/.installed

.venv-%/.installed: pyproject.toml
	@scripts/install-python "$(PYTHON)" .venv-$* '.[$*,test]' && touch $@
