# shellcheck shell=sh
# Shared by the scripts of this folder, which run from the root of the source tree.

SERVICES=$HOME/.local/share/fairq/services
TOOLS=$HOME/.local/share/fairq/tools
S3=$HOME/.local/share/fairq/s3
export SERVICES TOOLS S3

say() { printf '==> %s\n' "$*" >&2; }

fail() {
    say "$*"
    exit 1
}

has() { command -v "$1" >/dev/null 2>&1; }

apt_install() {
    has apt-get || fail "Please install these, as this machine has no apt: $*"
    say "Installing with apt: $*"
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    # One unreachable source need not stop the install.
    $sudo apt-get update -qq || true
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@"
}
