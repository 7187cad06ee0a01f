# shellcheck shell=sh
# Shared by the scripts of this folder, which run from the root of the source tree.

SERVICES=$HOME/.local/share/fairq/services
TOOLS=$HOME/.local/share/fairq/tools
S3=$HOME/.local/share/fairq/s3
TORCH=$HOME/.local/share/fairq/torch
PEERS=$HOME/.local/share/fairq/peers
RELEASE_1=$HOME/.local/share/fairq/release-1
PACKAGING=$HOME/.local/share/fairq/packaging
export SERVICES TOOLS S3 TORCH PEERS RELEASE_1 PACKAGING

say() { printf '==> %s\n' "$*" >&2; }

fail() {
    say "$*"
    exit 1
}

has() { for wanted; do command -v "$wanted" >/dev/null 2>&1 || return 1; done; }

apt_install() {
    has apt-get || fail "Please install these, as this machine has no apt: $*"
    say "Installing with apt: $*"
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    # One unreachable source need not stop the install.
    $sudo apt-get update -qq || true
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@"
}

# PyPI's PyTorch comes with gigabytes of CUDA.
install_torch() {
    [ ! -x "$TORCH/bin/torchrun" ] || return 0
    has micromamba || fail "Please install micromamba, which brings PyTorch"
    say "Installing from conda-forge into $TORCH: pytorch-cpu"
    micromamba create --quiet --yes --prefix "$TORCH" --override-channels --channel conda-forge python=3.11 pytorch-cpu numpy pip
}

# install_with_pip FOLDER REQUIREMENTS [PYTHON]: a virtual environment, which also sees the packages of PYTHON.
install_with_pip() {
    ! cmp -s "$2" "$1/requirements.txt" || return 0
    say "Installing with pip into $1: $(paste -sd ' ' "$2")"
    "${3:-python3}" -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    "${3:-python3}" -m venv ${3:+--system-site-packages} "$1"
    "$1/bin/pip" install --quiet --disable-pip-version-check --requirement "$2"
    cp "$2" "$1/requirements.txt"
}

# start_dev PROGRAM [FLAGS]: runs `fairq dev` until the script ends, and then removes $work.
start_dev() {
    program=$1 deadline=$(($(date +%s) + 120))
    shift
    "$program" dev --http off "$@" >"${work:?}/dev.log" 2>&1 &
    dev=$!
    trap 'kill "$dev"; wait "$dev"; rm -rf "$work"' EXIT
    until "$program" workers 2>/dev/null | grep -q ready; do
        [ "$(date +%s)" -lt "$deadline" ] || fail "fairq dev has not started: $(cat "$work/dev.log")"
        sleep 0.2
    done
}

# Builds release 1 and its examples in $RELEASE_1, unless they are there.
build_release_1() {
    [ ! -x "$RELEASE_1/target/release/fairq" ] || return 0
    git cat-file -e '40fd8bb^{commit}' 2>/dev/null || fail "This clone lacks the commit 40fd8bb; try git fetch --unshallow"
    say "Building release 1 in $RELEASE_1"
    mkdir -p "$RELEASE_1"
    git archive 40fd8bb | tar -xC "$RELEASE_1"
    (cd "$RELEASE_1" && cargo build --quiet --locked --release --bins --examples --target-dir target)
}

# Builds the packages, unless FAIRQ_PACKAGES names a folder that has them.
need_packages() {
    [ -n "${FAIRQ_PACKAGES:-}" ] || scripts/package
    FAIRQ_PACKAGES=$(realpath "${FAIRQ_PACKAGES:-${CARGO_TARGET_DIR:-target}/packages}")
}

# blocks PAGE: the commands on a page of the manual, or on stdin.
# shellcheck disable=SC2016 # These are no expansions.
blocks() { sed -n '/^```sh$/,/^```$/p' "$@" | grep -v '^```'; }
