PYTHON ?= python3
VENV ?= .venv
INSTALLED := $(VENV)/.installed
CUDA_VENV ?= .venv-cuda
CUDA_PIP := $(CUDA_VENV)/bin/pip install -q -c $(CUDA_VENV)/constraints.txt
MOCK := $(CUDA_VENV)/bin/python -m mock_h100
IN_PARALLEL := -q -n 2 --dist worksteal
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: install lint test test-quick test-all test-cuda demo bench bench-mock model sweep gpu-check

install: $(INSTALLED)

# torch goes first, because DeepSpeed's build looks for it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt torch
	$(VENV)/bin/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

# The mock needs a CUDA build of torch, and no GPU. It uses only the Triton kernels of mamba-ssm. flash-attn-4 stands
# apart, because other packages choose other kernels where they find its compiler. vLLM's source is only read.
$(CUDA_VENV)/.installed: pyproject.toml constraints.txt constraints-cuda.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' constraints.txt | cat - constraints-cuda.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_PIP) torch torchcodec torchvision wheel
	$(CUDA_PIP) -e ".[dev]" flash-linear-attention kernels liger-kernel
	MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE $(CUDA_PIP) --no-deps --no-build-isolation mamba-ssm
	$(CUDA_PIP) --no-deps --upgrade --target $(CUDA_VENV)/flash-attn-4 flash-attn-4 apache-tvm-ffi quack-kernels \
		torch_c_dlpack_ext nvidia-cutlass-dsl $(addprefix nvidia-cutlass-dsl-libs-,base core cu12)
	$(CUDA_PIP) --no-deps --no-compile --upgrade --target $(CUDA_VENV)/vllm vllm
	touch $@

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

test: $(INSTALLED)
	$(VENV)/bin/pytest $(IN_PARALLEL) -m "not extended and not sweep"

test-quick: $(INSTALLED)
	$(VENV)/bin/pytest -q -m "not slow and not extended and not sweep"

test-all: $(INSTALLED)
	$(VENV)/bin/pytest $(IN_PARALLEL)

test-cuda: $(CUDA_VENV)/.installed
	$(MOCK) -m pytest $(IN_PARALLEL) tests/cuda tests/test_gpu.py
	$(CUDA_VENV)/bin/pytest -q tests/upstream tests/train/test_vision.py tests/train/test_video.py

demo: $(INSTALLED)
	$(VENV)/bin/python examples/demo.py

bench: $(INSTALLED) $(if $(ARGS),,bench-mock)
	$(VENV)/bin/python benchmarks/bench.py $(ARGS)

bench-mock: $(CUDA_VENV)/.installed
	$(MOCK) benchmarks/on_mock.py

model: $(CUDA_VENV)/.installed
	$(MOCK) benchmarks/modelled.py

sweep: $(INSTALLED)
	$(VENV)/bin/python tools/sweep.py
	$(VENV)/bin/pytest $(IN_PARALLEL) -m sweep

gpu-check: $(INSTALLED)
	$(VENV)/bin/pytest -q tests/test_gpu.py
	$(VENV)/bin/python benchmarks/bench.py --gpu-check
