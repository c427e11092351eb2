PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

# The GPU targets can use any Python that has the requirements, such as ComfyUI's: make bench-gpu GPU_PYTHON=...
GPU_PYTHON ?= $(BIN)/python
GPU_SETUP := $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/installed-dev)
GPU_WORKERS ?= $(shell "$(GPU_PYTHON)" -c "import os, torch; print(min(os.cpu_count(), torch.cuda.mem_get_info()[0] // 2**33))")
GPU_TESTS := tests/test_gpu.py tests/test_gpu_graphs.py tests/test_fused_blocks.py tests/test_decoders.py

.PHONY: demo test test-gpu bench-gpu lint

demo: .venv/installed
	$(BIN)/flux2-trainer demo --out demo-run

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder

# The monitor's tests fill the VRAM and read the GPU's load, so they run alone.
test-gpu: $(GPU_SETUP)
	"$(GPU_PYTHON)" -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no GPU')"
	OMP_NUM_THREADS=1 "$(GPU_PYTHON)" -m pytest -m gpu -n $(GPU_WORKERS) --dist worksteal $(GPU_TESTS)
	"$(GPU_PYTHON)" -m pytest tests/test_gpu_monitor.py

# PEER is a checkout of ostris/ai-toolkit.
bench-gpu: $(GPU_SETUP)
	"$(GPU_PYTHON)" -m benchmarks.gpu_step $(if $(PEER),--peer "$(PEER)")

# mypy needs an importable name for the pack, which a folder with hyphens is not.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	links=$$(mktemp -d) && ln -s "$(CURDIR)" "$$links/pack" && cd "$$links" && \
	"$(CURDIR)/$(BIN)/mypy" --config-file pack/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		-m pack -p pack.nodes -p pack.trainer_core; \
	status=$$?; rm -r "$$links"; exit $$status

.venv/installed: pyproject.toml requirements.txt
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time, torch is a download of a few gigabytes."
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
