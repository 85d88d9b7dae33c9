# The GPU extra that this machine can use, if any.
GPU ?= $(shell if nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12'; then echo ,cuda12; \
	elif nvidia-smi -L >/dev/null 2>&1; then echo ,cuda; elif [ -e /dev/kfd ]; then echo ,rocm; fi)
BIN := .venv/bin
export PYTHON
# With this set, as in many containers, each process would compile JAX's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow lint lowering manual installs chart notebooks sweep

demo: .venv/installed
	$(BIN)/jaxattn demo

test: .venv/installed
	$(BIN)/pytest --quiet --numprocesses logical --maxprocesses 8 --dist loadgroup -m "not (slow or lowering or manual)"

slow: .venv/installed
	$(BIN)/pytest --quiet --numprocesses logical --maxprocesses 4 -m slow

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Both releases of jax take the same sample, so the second finds its kernels in Triton's cache.
lowering:
	scripts/check-lowering cuda13 newest $(WORKERS)
	scripts/check-lowering cuda13 oldest $(WORKERS)
	scripts/check-lowering rocm7 newest $(WORKERS)
	scripts/check-lowering rocm7 oldest $(WORKERS)
	scripts/check-lowering cuda12 oldest tests/chips/test_toolkit.py

manual: .venv/installed
	$(BIN)/pytest --quiet --numprocesses logical --maxprocesses 4 --dist loadgroup tests/manual

sweep: export SWEEP = all
sweep: WORKERS = --numprocesses logical --maxprocesses 8
sweep: .venv/installed lowering
	$(BIN)/pytest --quiet $(WORKERS) -m "not lowering" tests/chips/test_sweep.py

chart: .venv/installed
	$(BIN)/python notebooks/speed_chart.py docs/speed.svg

notebooks: .venv/installed
	scripts/make-venv .venv --editable ".[notebooks]"
	$(BIN)/jupyter lab notebooks

installs:
	scripts/check-install wheel
	scripts/check-install git

.venv/installed: pyproject.toml
	scripts/make-venv .venv --editable ".[dev$(GPU)]"
	touch $@
