# Every target sets up what it needs, in .venv. It takes Python 3.11+, Rust 1.89+ and a C++20 compiler.
PYTHON ?= python3
# Such as "torch==2.11.0". By default a new .venv gets the newest supported release, and an old one keeps its own.
TORCH ?=
CAPTION ?= this flower has large purple petals
export CAPTION
export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

.PHONY: demo test lint bench install

demo: install
	.venv/bin/pixelrs sample --caption "$$CAPTION" -n 16 -o flower.png

test: install
	cargo test --release
	.venv/bin/pytest

lint: install
	cargo fmt --all --check
	cargo clippy --release --workspace --all-targets --all-features -- -D warnings
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy

bench: install
	cargo bench
	.venv/bin/python -m benches.cpu

install: .venv/ready
	.venv/bin/maturin develop --extras dev

# All the dependencies are resolved together and first, since the build links against the torch that they settle on.
.venv/ready: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/python -c 'import tomllib; settings = tomllib.load(open("pyproject.toml", "rb")); \
	project = settings["project"]; \
	print(*settings["build-system"]["requires"], *project["dependencies"], *project["optional-dependencies"]["dev"], sep="\n")' \
	> .venv/requirements.txt
	.venv/bin/python -m pip install -r .venv/requirements.txt $(TORCH)
	touch $@
