PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The percentage of lines and branches that gate/ and policy/ must each reach.
COVERAGE_FLOOR := 97
# Four even on two cores, since many tests wait. A worker takes whole files, in order, and so shares their fixtures.
PARALLEL := -n 4 --dist loadfile --no-loadscope-reorder

# The tests start many Python processes, and each would compile iceveil anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint unit coverage interop interop-full deploy-test fuzz bench docs constraints

demo: $(INSTALLED)  ## The whole story, on an embedded catalog
	$(BIN)/iceveil demo

test: lint unit  ## Everything that needs no outside program

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: $(INSTALLED)
	$(BIN)/pytest -q $(PARALLEL)

coverage: $(INSTALLED)  ## The tests of `unit` with branch coverage; it reports even if one fails
	$(BIN)/coverage erase
	status=0; \
	$(BIN)/coverage run -m pytest -q $(PARALLEL) $(ARGS) || status=1; \
	$(BIN)/coverage combine -q && $(BIN)/coverage report || status=1; \
	for part in gate policy; do \
		printf '%s/ (floor $(COVERAGE_FLOOR)): ' $$part; \
		$(BIN)/coverage report --include "proxy/iceveil/$$part/*" --format total --fail-under $(COVERAGE_FLOOR) || status=1; \
	done; \
	exit $$status

interop: $(INSTALLED)  ## Real catalogs, Spark 3.5 and the Python engines; fetches what it needs
	$(BIN)/pytest -q tests/interop -m "not full"

interop-full: $(INSTALLED)  ## Those, and every other engine and version
	$(BIN)/pytest -q tests/interop

deploy-test: $(INSTALLED)  ## The image, Kubernetes, alert rules, replicas and Ray; the image needs root
	$(BIN)/pip install -q -c constraints.txt -e ".[ray]"
	$(BIN)/pytest -q tests/deploy

fuzz: $(INSTALLED)  ## The property tests, with many more examples
	HYPOTHESIS_PROFILE=long $(BIN)/pytest -q -m hypothesis --timeout 0 -n auto

bench: $(INSTALLED)  ## The figures of docs/reference/performance.md; ARGS=--write puts them there
	$(BIN)/python -m tests.benchmarks $(ARGS)

docs: $(INSTALLED)  ## Write the configuration reference from the settings models
	$(BIN)/python -m tests.docs.configuration

constraints:  ## Pin the newest versions that work together
	uv pip compile -q --universal --python-version 3.11 --all-extras --no-header --no-annotate -o constraints.txt pyproject.toml

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
