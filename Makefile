# Needs uv. Each target installs what it needs into a virtual environment in this folder.
export VLLM_NO_USAGE_STATS := 1
# vLLM takes three times as long to import without its bytecode cache.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
ENV := .venv/.installed
OTHER_RELEASES := 0.34 0.36
SERVERS := .tools/servers
STRETCH := --skip 8000 --requests 2000 --device-blocks 2000 --blocks 2000
# The benchmarks run on the newest vLLM.
BENCH_ENV := .venv-0.36/.installed
BENCH := $(dir $(BENCH_ENV))bin/python
AGENTS := $(BENCH) -m benchmarks.agents --jobs 2
FINALISTS := --only lru-window lazy-window ours
PYTEST := pytest -q --numprocesses 2 --dist loadfile

define install
	uv venv --quiet --allow-existing --python '>=3.11,<3.15' $(@D)
	uv pip install --quiet --python $(@D) 'vllm==$(1).*' -e '.[valkey,s3,mooncake,encryption,plot]' \
		-e examples/cpu-platform -e examples/extension --group test --group lint
	touch $@
endef

.PHONY: demo serve test quick lint soak mutants servers extra starts bench gpu bench-agents bench-tiers bench-hits

demo: $(ENV)
	@$(BIN)/python examples/demo.py

serve: $(ENV)
	PATH="$(abspath $(BIN)):$$PATH" examples/serve.sh

test: $(ENV) servers $(addprefix test-,$(OTHER_RELEASES))
	$(BIN)/$(PYTEST)

# What depends on vLLM's release.
test-%: .venv-%/.installed servers
	.venv-$*/bin/$(PYTEST) tests/simulation tests/scheduler tests/worker tests/vllm \
		tests/engine/test_reload.py tests/layouts tests/cli/test_launch.py -k 'not fails_without and (not test_reload or mamba)'

quick: $(ENV)
	$(BIN)/$(PYTEST) -m 'not engine and not slow' $(addprefix --ignore tests/,engine scheduler worker vllm simulation layouts mooncake)

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry vllm_kv_offload_plugin

soak: $(ENV)
	$(BIN)/python -m tests.simulation --seeds 20000

mutants: $(ENV)
	$(BIN)/python -m tests.simulation --mutants

# Dynamo's indexer stays out of the environment, whose pydantic it would pin.
extra: $(ENV) servers
	uv pip install --quiet --python .venv --no-deps --target .tools/dynamo ai-dynamo-runtime
	PYTHONPATH=.tools/dynamo $(BIN)/$(PYTEST) tests/engine --extra -m extra --ignore tests/engine/test_starts.py

# Every kind of model with every feature, on every release.
starts: $(ENV) $(OTHER_RELEASES:%=.venv-%/.installed)
	$(foreach env,$(^D),$(env)/bin/pytest -q --numprocesses 2 --extra tests/engine/test_starts.py &&) true

# Installs nothing, so that it runs in any image with torch, Triton and pytest.
gpu:
	$(or $(PYTHON),$(wildcard $(BIN)/python),python3) -m tests.gpu

# With TRACES='a.jsonl b.jsonl', it replays those too.
bench: $(BENCH_ENV) bench-agents
	$(BENCH) -m benchmarks
	$(BENCH) -m benchmarks.scheduler_time
	$(foreach trace,$(TRACES),$(BENCH) -m benchmarks.traces $(trace) --jobs 2 && \
		$(BENCH) -m benchmarks.hits trace $(trace) $(STRETCH) --disk &&) true

# With CONVERSATIONS=a.jsonl, it takes those in place of generated ones.
bench-agents: $(BENCH_ENV)
	$(AGENTS) $(CONVERSATIONS)
	$(AGENTS) $(CONVERSATIONS) --agents 48 --ram 4 --count 144 $(FINALISTS)
	$(AGENTS) $(CONVERSATIONS) --disk 3 --only ours
	$(AGENTS) $(CONVERSATIONS) --models gpt-oss qwen3.5 --engine scheduler
	$(AGENTS) $(CONVERSATIONS) --agents 6 --count 24 $(FINALISTS)
	$(AGENTS) --open 0.5 --count 500 $(FINALISTS)
	$(AGENTS) --open 2 --count 500 --no-repeats $(FINALISTS)

bench-tiers: $(BENCH_ENV) servers
	@command -v fio >/dev/null || test -x $(SERVERS)/bin/fio || micromamba install --quiet --yes \
		--prefix $(abspath $(SERVERS)) --override-channels --channel conda-forge fio
	$(BENCH) -m benchmarks.tiers

bench-hits: $(BENCH_ENV)
	$(BENCH) -m benchmarks.hits hybrids

servers:
	@test -x $(SERVERS)/bin/weed -a -x $(SERVERS)/bin/prometheus || \
		micromamba create --quiet --yes --prefix $(abspath $(SERVERS)) --override-channels \
			--channel conda-forge valkey-server seaweedfs prometheus || \
		echo "Without micromamba, tests that need valkey-server, weed or prometheus on PATH are skipped."
	@# conda-forge's Prometheus comes without promtool.
	@command -v promtool >/dev/null || test -x $(SERVERS)/bin/promtool || \
		(mkdir -p $(SERVERS)/bin && cd $(SERVERS) && apt-get download -qq prometheus && \
			dpkg-deb --extract prometheus_*.deb debian && mv debian/usr/bin/promtool bin) || \
		echo "Without promtool, the tests of the alert rules are skipped."

$(ENV): pyproject.toml $(wildcard examples/*/pyproject.toml)
	$(call install,0.35)

.PRECIOUS: .venv-%/.installed
.venv-%/.installed: pyproject.toml $(wildcard examples/*/pyproject.toml)
	$(call install,$*)
