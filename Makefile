# `make demo` and `make test` install whatever they need into .venv and .tools.
BIN := .venv/bin
UV := .tools/uv/bin/uv
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/uv/bin:$(CURDIR)/.tools/seaweedfs/bin:$(PATH):$(CURDIR)/.tools/ollama/bin
# Many images set this. Every process would then compile torch and Prefect again, for 20 seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo dist dist-edgeproof dist-llama test test-arm test-models lint programs

install: .venv/installed

$(UV):
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: | $(UV)
	$(UV) venv --quiet --allow-existing --python '>=3.11,<3.14' .venv

.venv/installed-base: pyproject.toml setup.py | .venv/pyvenv.cfg $(UV)
	$(UV) pip install --quiet --python .venv --editable .
	touch $@

.venv/installed: pyproject.toml setup.py $(wildcard infra/llama/*) | .venv/pyvenv.cfg $(UV)
	$(UV) pip install --quiet --python .venv --editable '.[all]' --group dev
	touch $@

demo: .venv/installed-base
	$(BIN)/edgeproof convert $(MODEL) --to build/demo
	$(BIN)/edgeproof chat build/demo/SmolLM2-135M-Instruct/xnnpack-8da8w --prompt "What is the capital of France?"

dist: dist-edgeproof dist-llama

# The wheel is built from a source package, so that it names no folder of this clone: see setup.py.
dist-edgeproof: | $(UV)
	rm -f dist/edgeproof-*
	$(UV) build --quiet --out-dir dist .
	rm dist/edgeproof-*.tar.gz

# A wheel for other CPUs of this platform (on x86, any with AVX2), and the source for all others.
dist-llama: | $(UV)
	rm -f dist/edgeproof_llama-*
	CMAKE_ARGS='-DGGML_NATIVE=OFF -DGGML_OPENMP=OFF' $(UV) build --quiet --out-dir dist infra/llama

programs:
	bash .ci/programs

test: install programs
	$(BIN)/pytest --numprocesses 2 --dist loadfile --durations 15

.tools/arm/forward: tests/arm/install tests/arm/forward.cpp | $(UV)
	bash tests/arm/install .tools/arm

test-arm: install .tools/arm/forward
	$(BIN)/pytest --quiet tests/arm/parity.py

# Downloads 3.1 GB of trained models. For a part: make test-models ONLY='--recipes onnx-q8'
test-models: install programs
	$(BIN)/python -m benchmarks.trained $(ONLY)

# mypy and import-linter cannot follow the package's mapped folders, so they read a staged copy.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/staged && mkdir -p build/staged && cp -r edgeproof benchmarks build/staged
	cp -r flows tasks configs build/staged/edgeproof
	cd build/staged && mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p edgeproof -p benchmarks
	cd build/staged && PYTHONPATH=. lint-imports --no-cache ../../pyproject.toml
