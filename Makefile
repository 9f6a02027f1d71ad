CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
BIN := $(TARGET)/debug

.PHONY: build test demo lint help

build: ## Build every program, into target/debug
	$(CARGO) build --locked --workspace

test: build ## Run every test; ONLY=word runs those with the word in their name
	$(CARGO) test --locked --workspace --no-fail-fast -- $(ONLY)

# The last release of format 1.
RELEASED := e1d49b5
.PHONY: released
released: $(TARGET)/released/debug/diskward ## Build the earlier release from git's history, for the upgrade tests

$(TARGET)/released/debug/diskward:
	mkdir -p $(TARGET)/released/source
	git archive $(RELEASED) | tar -x -C $(TARGET)/released/source
	$(CARGO) build --locked --workspace --bin diskward \
		--manifest-path $(TARGET)/released/source/Cargo.toml --target-dir $(TARGET)/released

.PHONY: bench
bench: ## Measure speed and memory into target/bench.json; takes ONLY=part and KEYS=rising
	$(CARGO) build --locked --release --workspace
	$(TARGET)/release/bench $(ONLY)

.PHONY: soak
soak: ## Simulate 1,000,000 schedules; SEEDS=N runs fewer, and SEED=N traces one
	$(CARGO) run --locked --release -p diskward-tests --bin soak -- \
		$(if $(SEED),replay $(SEED) $(MUTANT),run $(or $(SEEDS),1000000) $(FIRST))

.PHONY: chaos
chaos: ## Run real processes through faults and kill -9s; takes LEDGER, OPERATIONS, KILLS, SEED
	$(CARGO) build --locked --release --workspace
	$(TARGET)/release/chaos ledger=$(LEDGER) operations=$(OPERATIONS) kills=$(KILLS) seed=$(SEED)

demo: build ## Watch creates survive a timeout, a kill -9 and a cancel
	@$(BIN)/demo

.PHONY: demo-cluster
demo-cluster: build ## Watch a cluster take over from a killed member; needs PostgreSQL
	@$(BIN)/demo cluster

# The workspace turns on `internals`, which hides dead code, so diskward is also checked alone.
lint: ## Check formatting, clippy's lints and the API documentation
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked -p diskward -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --locked --workspace --no-deps

include provider/dist/dist.mk

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
