PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := $(VENV)/.installed-eval-openvino
DEV := $(VENV)/.installed-dev
BUDGET ?= default
SEED ?= 0
DATA ?= build/data
MODELS := $(foreach method,paper fused fast,build/models/$(method)-fp32.onnx build/models/$(method)-int8.onnx)
MODEL_SOURCES := $(wildcard $(addsuffix /*.py,calibrate/* export/* export/*/graph export/*/network) export/*/*/*.npz)
# A prefix that holds ONNX Runtime, libjpeg-turbo, libpng, libwebp, zlib, libexif and nlohmann_json.
CPP_DEPS ?= build/cpp-deps
CONDA ?= $(firstword $(shell command -v micromamba mamba conda))
CONDA_CREATE = $(or $(CONDA),$(error install micromamba or conda; see docs/cpp.md)) create --yes --quiet \
	--prefix $(abspath $@) --override-channels --channel conda-forge
CMAKE := cmake -S runtime/cpp -DCMAKE_PREFIX_PATH=$(abspath $(CPP_DEPS))

RAY_TESTS := tests/runtime/test_ray_scan.py
CPP_SOURCES := $(shell find runtime/cpp examples/cpp -name '*.[ch]pp')

.PHONY: demo test test-parallel test-ray test-quick lint wheels format lock api-docs soak cpp cpp-package cpp-sanitized triton-environment litellm-environment bench-interfaces gpu-check install-gpu models bench reproduce threats adaptive sanitizing residual builtin bundled data
.PRECIOUS: $(VENV)/.installed-%

# The stamp's name lists the extras.
$(VENV)/.installed-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[$$(echo $* | tr - ,)]"
	touch $@

demo: $(DEMO)
	$(BIN)/python -m a4d_eval.demo
	$(MAKE) build/models/fused-fp32.onnx
	$(BIN)/python -m a4d_eval.demo build/models/fused-fp32.onnx

test: export OMP_NUM_THREADS = 1
# The tests start hundreds of processes. Cached bytecode and huge pages shorten each start, and each load of CLIP.
test: export PYTHONDONTWRITEBYTECODE =
test: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1
test:
	$(MAKE) --jobs 3 $(DEV) cpp-package cpp-sanitized triton-environment litellm-environment build/s3-server
	$(MAKE) --jobs 3 lint test-ray test-parallel

# Three workers keep two cores busy, since many tests wait for a server. By default, the files with the fewest tests
# would run last, and they are among the slowest.
test-parallel: $(DEV)
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --ignore $(RAY_TESTS)

# Ray's tests start a cluster, so they have a pytest process of their own.
test-ray: $(DEV)
	$(BIN)/pytest $(RAY_TESTS)

test-quick: lint
	$(BIN)/pytest --quick

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)
	$(BIN)/lint-imports
	$(BIN)/mypy

# Asks pip's resolver whether every dependency has a wheel on each supported platform.
wheels: $(DEV)
	$(BIN)/python tests/check_wheels.py

format: $(DEV)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_SOURCES)

lock: $(DEV)
	{ echo "# The versions that the Makefile installs. \`make lock\` writes this file from the environment."; \
		$(BIN)/pip list --format freeze --exclude a4d --exclude pip --exclude setuptools; } > constraints.txt

api-docs: $(DEV)
	$(BIN)/python docs/generate_api.py > docs/api.md

soak: $(DEV)
	$(BIN)/pytest -m soak -s

$(CPP_DEPS):
	$(CONDA_CREATE) 'onnxruntime-cpp=*=*cpu*' libjpeg-turbo libpng libwebp-base zlib libexif nlohmann_json

cpp: | $(CPP_DEPS)
	$(CMAKE) -B build/cpp
	cmake --build build/cpp --parallel 2

cpp-package: cpp
	rm -rf build/package && cmake --install build/cpp --strip --prefix "$(abspath build/package/a4d)"
	tar -C build/package -czf build/a4d-cpp.tar.gz a4d

cpp-sanitized: | $(CPP_DEPS)
	$(CMAKE) -B build/cpp-sanitized -DA4D_BUILD_TESTS=ON -DA4D_BUILD_TOOLS=OFF
	cmake --build build/cpp-sanitized --parallel 2 --target a4d-test

# Triton's Python backend needs numpy 1, so this environment also tests a4d at its lowest supported versions.
triton-environment: build/triton/.installed

build/triton/.installed: pyproject.toml
	$(PYTHON) -m venv build/triton
	build/triton/bin/pip install --quiet --disable-pip-version-check -e ".[calibrate]" numpy==1.26.* cuda-bindings==12.9.* \
		'tritonclient[http]'
	build/triton/bin/pip install --quiet --disable-pip-version-check --no-deps nvidia-pytriton==0.7.0
	version=$$($(PYTHON) -c "import sysconfig; print(sysconfig.get_python_version())"); \
		cd build/triton/lib/python$$version/site-packages/pytriton/tritonserver && \
		cp python_backend_stubs/$$version/triton_python_backend_stub backends/python/
	touch $@

# The real LiteLLM proxy, for the tests of the guardrail route. Its pins conflict with those of .venv.
litellm-environment: build/litellm/.installed

build/litellm/.installed:
	$(PYTHON) -m venv build/litellm
	build/litellm/bin/pip install --quiet --disable-pip-version-check 'litellm[proxy]==1.117.1'
	touch $@

# rclone is the S3 server of the tests.
build/s3-server:
	$(CONDA_CREATE) rclone

# It installs nothing, so that it runs without a network.
gpu-check:
	PYTHONPATH=runtime:calibrate:export:eval:$$PYTHONPATH $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m a4d_eval.bench.gpu_check

install-gpu: $(VENV)/.installed-eval-tensorrt
	$(BIN)/pip uninstall --yes onnxruntime onnxruntime-gpu
	$(BIN)/pip install "onnxruntime-gpu[cuda,cudnn]" "cuda-bindings==13.*" onnx

build/models/%.onnx: $(MODEL_SOURCES) | $(DEMO)
	$(BIN)/a4d export --method $(word 1,$(subst -, ,$*)) --precision $(word 2,$(subst -, ,$*)) -o $@

models: $(MODELS)

bench: $(patsubst %,build/models/%.onnx,fast-fp32 fused-int8)
	$(BIN)/a4d bench $< --beside $(filter-out $<,$^) --peers --threads 2 --size 1920x1080,4000x3000 \
		$(if $(FILES),--files "$(FILES)") -o build/bench

# The baseline is the last release, which imports cykooz.resizer.
bench-interfaces: $(DEV) cpp
	mkdir -p build/baseline && git archive 466b095 runtime/a4d | tar -x -C build/baseline
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt cykooz.resizer
	$(BIN)/python -m a4d_eval.bench.interfaces --baseline build/baseline/runtime $(if $(QUICK),--quick) \
		$(if $(FILES),--files "$(FILES)")

data: | $(DEMO)
	$(BIN)/python -m a4d_export.fetch --data "$(DATA)" $(if $(ROLE),--role $(ROLE))

STUDY = $(BIN)/python -m a4d_eval.studies --data "$(DATA)" --build build/models --results docs/results \
	--budget $(BUDGET) $(if $(CLASSIFIERS),--classifiers $(CLASSIFIERS)) $(if $(DETECTOR),--detector "$(DETECTOR)")

reproduce: data build/models/paper-fp32.onnx
	$(STUDY) tiny-imagenet photos

threats: data
	$(STUDY) threats false-alarms

adaptive: data build/models/fused-fp32.onnx
	$(STUDY) evasion bypass fused

sanitizing: data
	$(STUDY) sanitizer-accuracy sanitizer-attacks sanitizer-scaling

residual: data | $(DEMO)
	$(BIN)/python -m a4d_export --data "$(DATA)" --seed $(SEED) $(if $(WEIGHTS),--weights "$(WEIGHTS)") \
		$(if $(ROUNDS),--rounds $(ROUNDS))

bundled: $(DEMO)
	$(BIN)/a4d export --method fast -o runtime/a4d/model/bundled.onnx

builtin: data | $(DEMO)
	$(BIN)/python -m a4d_export.measure --data "$(DATA)" $(if $(CLIP),--clip $(CLIP))
