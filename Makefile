# Needs Python 3.11 or later and Rust 1.89 or later. Everything else is installed on demand.
# The environment lives outside the checkout, because torch is several GB and worth keeping.
PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rxhash
VENV ?= $(CACHE)/venv

export VIRTUAL_ENV := $(VENV)
export PATH := $(VENV)/bin:$(PATH):$(CACHE)/s3/bin:$(CACHE)/llama/bin
export UV_SYSTEM_CERTS ?= 1
export HF_HUB_DISABLE_TELEMETRY := 1
# With it set, each process that a test starts would compile torch and transformers anew.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(VENV)/bin

.PHONY: demo test lint format bench sweep fuzz test-stacks test-engines test-tinker test-cross test-packages setup-demo setup-dev setup-s3 setup-llama setup-engines

demo: setup-demo
	$(BIN)/python examples/demo.py

test: setup-dev setup-s3 setup-llama
	cargo test --locked
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cargo clippy --locked --all-targets --all-features -- -D warnings
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache --no-logo

format: setup-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	cargo fmt
	cargo fmt --manifest-path fuzz/Cargo.toml

# ipsec_mb needs Debian's libipsec-mb-dev, which is for x86-64.
bench: ENGINES = vllm
bench: setup-dev setup-engines setup-llama
	cargo bench --bench kernels
	for script in ipsec_mb checkpoints real_work per_tensor ranks rivals scaling live_models adapters token_windows diffing gguf_files signing engines sass; do \
		$(BIN)/python benches/$$script.py || exit; \
	done

sweep: setup-dev
	$(BIN)/python tests/loaders/architectures.py

# The parsers have no unsafe code, so they need no sanitizer, and that lets stable Rust run them.
FUZZ_SECONDS ?= 300
fuzz:
	cargo fuzz --version || cargo install --locked cargo-fuzz
	mkdir -p fuzz/corpus/header fuzz/corpus/gguf
	cp tests/vectors/adapter/*.safetensors fuzz/corpus/header
	cp tests/vectors/gguf/*.gguf fuzz/corpus/gguf
	for target in header gguf; do cargo fuzz run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) || exit; done

# Every training stack on real ranks, with LoRA, accumulation and mixed precision. `make test` has a sample.
test-stacks: setup-dev
	$(BIN)/pytest -m matrix

# Real vLLM and SGLang servers on this CPU. ONLY picks tests by name, as pytest's -k does.
# ENGINES names the environments to install, such as vllm, sglang-0.5.12 or verl. The default is all.
# slime has no wheel, so its recipe runs only if RXHASH_TEST_SLIME names a checkout.
export RXHASH_TEST_ENGINES := $(CACHE)/engines
test-engines: setup-engines
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m engines -k '$(ONLY)' tests/engines

setup-engines: setup-dev
	tests/engines/install $(VENV) $(RXHASH_TEST_ENGINES) $(ENGINES)

# SkyRL needs Python 3.12 and pins an older Tinker SDK, so it has an environment of its own (6 GB).
SKYRL ?= $(CACHE)/skyrl
PYTHON312 ?= $(or $(wildcard $(HOME)/.pyenv/versions/3.12.*/bin/python),3.12)
test-tinker: setup-dev
	test -d $(SKYRL) || $(BIN)/uv venv --quiet --python $(lastword $(PYTHON312)) $(SKYRL)
	$(BIN)/uv pip install --quiet --python $(SKYRL) 'skyrl[tinker,jax]==0.4.0' 'jax<0.12' torch==2.13.0
	$(BIN)/python tests/skyrl/run.py $(SKYRL)

# The Arm kernel under QEMU, and a type check for Windows and macOS. It needs micromamba, and
# Debian's gcc-aarch64-linux-gnu and qemu-user.
CROSS := $(CACHE)/cross
OTHER_TARGETS := x86_64-pc-windows-msvc aarch64-apple-darwin aarch64-unknown-linux-gnu
test-cross: export PATH := $(CROSS)/bin:$(PATH)
test-cross: export CARGO_TARGET_DIR := target/cross
test-cross: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
test-cross: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER := qemu-aarch64 -L /usr/aarch64-linux-gnu
test-cross:
	test -d $(CROSS) || micromamba create --quiet --yes --prefix $(CROSS) --channel conda-forge \
		actionlint rust=1.94 $(OTHER_TARGETS:%=rust-std-%=1.94)
	$(CROSS)/bin/actionlint
	PYO3_NO_PYTHON=1 $(CROSS)/bin/cargo clippy --locked --features python $(OTHER_TARGETS:%=--target %) -- -D warnings
	$(CROSS)/bin/cargo test --locked --target aarch64-unknown-linux-gnu --lib --test core --test nist

test-packages: setup-demo
	bash tests/packages.sh

setup-demo setup-dev: setup-%: $(BIN)/uv
	$(BIN)/uv pip install --quiet --group $*
	$(BIN)/uv pip install --quiet --no-build-isolation --reinstall-package rxhash --editable .

# The S3 tests run a real server, SeaweedFS. Without it they skip.
setup-s3:
	command -v weed || ! command -v micromamba || micromamba create --quiet --yes --prefix $(CACHE)/s3 --channel conda-forge seaweedfs

# Some GGUF tests run llama.cpp's own tools. Without them they skip.
setup-llama:
	command -v llama-quantize || ! command -v micromamba || micromamba create --quiet --yes --prefix $(CACHE)/llama --channel conda-forge 'llama.cpp=*=cpu*'

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
