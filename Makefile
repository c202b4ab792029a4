# Each target does its own set-up, in .venv.
PYTHON ?= python3
# The tests need a CUDA build of torch, but no GPU.
TORCH ?= torch==2.14.1
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# USE_UV=1 sets up a minute or two sooner. It is not the default, because uv ignores pip's configuration.
WITH_UV := $(PIP) uv && $(BIN)/uv pip install --quiet --python .venv --editable ".[dev]"

CLANG_FORMAT ?= clang-format-14
PRETTIER ?= npx --yes prettier@3.10.3
NATIVE = $(shell git ls-files '*.c' '*.cpp' '*.h')
WEB = $(shell git ls-files '*.js')

# The wheel's compiler, other Pythons and the release checks' programs come from conda-forge, and are kept in TOOLS.
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
TOOLS ?= build/tools
CONDA_TOOLS := $(abspath $(TOOLS))
CREATE = $(or $(CONDA),$(error this target needs micromamba, mamba or conda on the PATH)) \
  create --yes --quiet --override-channels --channel conda-forge --prefix
PYTHONS := $(foreach version,3.11 3.12 3.13 3.14,$(CONDA_TOOLS)/bin/python$(version))
WITH_TOOLS := PATH="$(abspath $(BIN)):$(CONDA_TOOLS)/bin:$$PATH"
# torch's own wheels need this glibc. Python 3.12's wheel uses the stable ABI, so it serves every later version too.
GLIBC := 2.28
WHEEL_PYTHONS := 3.11 3.12
DIST ?= dist
MACHINE := $(shell uname -m)
CONDA_PLATFORM := linux-$(MACHINE:x86_64=64)
WHEEL_TOOLS := $(CONDA_TOOLS)/wheel/bin

.PHONY: demo test test-slow lint format docs pictures benchmark wheel tools matrix release-checks

demo: .venv/installed
	$(BIN)/gpuviz demo

test: .venv/installed .venv/browser
	$(BIN)/pytest -n 3 $(PYTEST_ARGS)

test-slow: .venv/trainers .venv/browser
	$(BIN)/pytest -n 2 -m "slow and not release" $(PYTEST_ARGS)

lint: .venv/installed .venv/formatters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(CLANG_FORMAT) --dry-run --Werror $(NATIVE)
	@$(PRETTIER) --check $(WEB)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed .venv/formatters
	$(BIN)/ruff format .
	@$(CLANG_FORMAT) -i $(NATIVE)
	@$(PRETTIER) --log-level warn --write $(WEB)

# The site goes to build/site. A broken link or anchor fails the build.
docs: .venv/installed
	$(BIN)/mkdocs build

pictures: .venv/installed .venv/browser
	$(BIN)/python docs/pictures.py $(PICTURES)

benchmark: .venv/installed
	$(BIN)/python benchmarks/overhead.py

# The wheels are built from the sdist. The C++ library is linked in, since an old system's own is too old.
wheel: $(CONDA_TOOLS)/wheel/installed $(WHEEL_PYTHONS:%=$(CONDA_TOOLS)/bin/python%)
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(WHEEL_TOOLS)/python -m build --sdist --outdir "$$scratch" .; \
	for version in $(WHEEL_PYTHONS); do \
	  CC=$(WHEEL_TOOLS)/$(MACHINE)-conda-linux-gnu-gcc CXX=$(WHEEL_TOOLS)/$(MACHINE)-conda-linux-gnu-g++ CFLAGS= CXXFLAGS= \
	  LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
	  $(CONDA_TOOLS)/bin/python$$version -m pip wheel --quiet --no-deps --no-cache-dir --wheel-dir "$$scratch" "$$scratch"/*.tar.gz; \
	done; \
	PATH="$(WHEEL_TOOLS):$$PATH" auditwheel repair --strip --only-plat --plat manylinux_$(subst .,_,$(GLIBC))_$(MACHINE) \
	  --wheel-dir "$(DIST)" "$$scratch"/*.whl; \
	cp "$$scratch"/*.tar.gz "$(DIST)"

tools: $(PYTHONS) $(CONDA_TOOLS)/programs/installed $(CONDA_TOOLS)/wheel/installed

matrix: .venv/installed $(PYTHONS)
	$(PIP) uv
	$(WITH_TOOLS) $(BIN)/python tests/matrix.py $(VERSIONS)

release-checks: .venv/trainers .venv/browser .venv/formatters tools
	$(PIP) uv selenium
	$(WITH_TOOLS) TOOLS="$(CONDA_TOOLS)" $(BIN)/pytest -m release $(PYTEST_ARGS)

$(CONDA_TOOLS)/bin/python%:
	$(CREATE) $(CONDA_TOOLS)/python$* python=$* pip
	mkdir -p $(@D) && ln -sf ../python$*/bin/python$* $@

$(CONDA_TOOLS)/programs/installed:
	$(CREATE) $(@D) firefox geckodriver openmpi seaweedfs
	mkdir -p $(CONDA_TOOLS)/bin && ln -sf $(addprefix $(@D)/bin/,firefox geckodriver mpirun weed) $(CONDA_TOOLS)/bin
	touch $@

$(CONDA_TOOLS)/wheel/installed:
	$(CREATE) $(@D) gxx_impl_$(CONDA_PLATFORM)=13 sysroot_$(CONDA_PLATFORM)=$(GLIBC) python=3.12 pip
	$(WHEEL_TOOLS)/python -m pip install --quiet auditwheel build patchelf
	touch $@

# An editable install lists its modules, and that list is wrong once one has become a package.
.venv/installed: pyproject.toml CMakeLists.txt $(wildcard gpuviz/core/*.h gpuviz/core/*.cpp gpuviz/trials/diversion/*.[ch]) \
  $(shell find gpuviz -name __init__.py)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -c "import torch" 2>/dev/null || $(PIP) --no-compile "$(TORCH)"
	$(if $(USE_UV),$(WITH_UV) || )$(PIP) --editable ".[dev]"
	touch $@

.venv/trainers: .venv/installed
	$(if $(USE_UV),$(BIN)/uv pip install --quiet --python .venv --editable ".[trainers]" || )$(PIP) --editable ".[trainers]"
	touch $@

.venv/formatters: | .venv/installed
	command -v $(CLANG_FORMAT) >/dev/null || { apt-get update -qq && apt-get install -y -qq clang-format-14; } >/dev/null
	command -v npx >/dev/null || { apt-get update -qq && apt-get install -y -qq npm; } >/dev/null
	touch $@

# Without a browser the browser tests are skipped, or fail under CI=true.
.venv/browser: | .venv/installed
	-{ test -n "$$CHROMIUM" || command -v chromium || command -v chromium-browser \
	  || { test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -y -qq chromium; } \
	  || $(BIN)/playwright install chromium; } >/dev/null && touch $@
