#!/usr/bin/env bash
# Runs the Slurm tests against the Slurm of a newer Debian release, with no accounting, on a cluster of its own.
# Usage: newer-slurm.sh [DEBIAN_RELEASE]

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Hosts are private namespaces, so the two clusters may have the same names and addresses.
usual=${RUNYARD_TESTBED_DIR:-/var/tmp/runyard-testbed}
export RUNYARD_TESTBED_DIR=$usual-newer
mkdir -p "$usual/cache" "$RUNYARD_TESTBED_DIR"
ln -sfT "$usual/cache" "$RUNYARD_TESTBED_DIR/cache"
trap 'testbed/slurm.sh down' EXIT
testbed/slurm.sh up --suite "${1:-trixie}"
eval "$(testbed/tools.sh env)"
eval "$(testbed/slurm.sh env)"
sinfo --version

need_accounting=(the_account_and_qos under_the_submit_limit looked_up_in_the_accounts)
cargo test --locked --workspace --test cli -- --include-ignored slurm:: slurm_recovery:: slurm_sweeps:: "${need_accounting[@]/#/--skip=}"
