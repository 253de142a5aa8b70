# Every target sets up what it needs, in .venv. It takes Python 3.11+, Rust 1.89+ and a C++17 compiler.
PYTHON ?= python3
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
	cargo fmt --check
	cargo clippy --release --all-targets --all-features -- -D warnings
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy

bench: install
	cargo bench
	.venv/bin/python -m benches.cpu

install: .venv/ready
	.venv/bin/maturin develop --extras dev

# The build's own requirements come first, since it links against torch.
.venv/ready: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' > .venv/build.txt
	.venv/bin/python -m pip install -r .venv/build.txt
	touch $@
