# Each target does all the set-up that it needs, in $(VENV).

VENV ?= .venv
# The release that SOAR is tested with. Triton is left to pip, because each torch names its own.
TORCH ?= torch==2.13.0
# More requirements for pip.
PINS ?=
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
PYTEST_ARGS ?=
# For the accuracy gate: where its artifacts go, the GPU that they are for, and a Triton other than $(VENV)'s.
GATE ?= build/gate
GATE_TARGET ?= sm90
GATE_TRITON ?=
MODEL_TESTS = tests/models tests/frontend tests/torch_backend tests/passes/test_rule_counts.py tests/runtime/text/test_text.py

IS_SUPPORTED = -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for each in python3.12 python3.11 python3; do \
	$$each $(IS_SUPPORTED) 2>/dev/null && echo $$each && break; done)
# To use a Python that has the packages already: make test-gpu RUN="python -m" --old-file=setup
RUN = $(VENV)/bin/python -m
EXTRAS =
SELECTION =

.PHONY: demo test test-all pytest test-gpu gate-artifacts test-gate test-models test-oldest survey lint setup

demo: $(VENV)/.installed-demo
	$(RUN) soar compile "$(MODEL)" -o artifact
	$(RUN) soar generate artifact --chat -p "$(PROMPT)"

# The linters run beside the tests, since mypy uses one core.
test test-all: setup
	@$(MAKE) --no-print-directory --old-file=setup --jobs=2 --keep-going lint pytest SELECTION='$(SELECTION)'

test-all: SELECTION = -m "not gpu"

# The tests start many processes, and under PYTHONDONTWRITEBYTECODE each would compile SOAR again.
pytest: setup
	$(RUN) compileall -q soar runtime models tests/support
	$(RUN) pytest -n auto --dist worksteal $(SELECTION) $(PYTEST_ARGS)

# tests/gpu/conftest.py chooses the number of workers. They take one test at a time, since the longest come first.
test-gpu: setup
	$(RUN) pytest -n auto --maxschedchunk 1 -m gpu tests/gpu $(PYTEST_ARGS)

# Needs no GPU. In one process, since each compile uses every core.
gate-artifacts: setup $(GATE_TRITON:%=build/triton-%)
	PYTHONPATH="$(GATE_TRITON:%=build/triton-%)" SOAR_TEST_GATE="$(GATE)" SOAR_TEST_BUILD_FOR=$(GATE_TARGET) \
	$(RUN) pytest -m gate tests/gpu $(PYTEST_ARGS)

test-gate: setup
	SOAR_TEST_GATE="$(GATE)" $(RUN) pytest -m gate tests/gpu $(PYTEST_ARGS)

build/triton-%: | setup
	$(RUN) pip install --no-deps --target $@ triton==$*

# The tests that rest on what torch and transformers do inside.
test-models: setup
	$(RUN) pytest -n auto -m "not gpu" $(MODEL_TESTS) $(PYTEST_ARGS)

# The lower bounds of pyproject.toml, in an environment of their own.
test-oldest:
	$(MAKE) test-models VENV=build/oldest TORCH=torch==2.11.0 PINS=transformers==5.17.0

survey: setup
	rm -f build/survey-*.json
	$(RUN) scripts.survey_models

lint: setup
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

setup: $(VENV)/.installed

# pip would compile bytecode on one core, and for the packages' own tests too. A few of torch's files never compile.
$(VENV)/.installed $(VENV)/.installed-demo: pyproject.toml setup.py | $(VENV)/bin/pip
	$(RUN) pip install --no-compile "$(TORCH)" $(PINS) --editable ".$(EXTRAS)"
	$(RUN) compileall -qq -j 0 -x 'site-packages/.*/tests/' $(VENV)/lib || true
	touch $(sort $@ $(VENV)/.installed-demo)

$(VENV)/.installed: EXTRAS = [dev]

$(VENV)/bin/pip:
	@test -n "$(PYTHON)" || { echo "SOAR needs Python 3.11 or later. Name one: make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
