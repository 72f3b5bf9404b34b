# shellcheck shell=bash disable=SC2034
# Paths and helpers that the scripts share.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=$root/build
# Slow products that outlive a checkout: QEMU's tree, guests, Python tools.
cache=${HALITE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/halite}
venv=$cache/venv

step() { printf '==> %s\n' "$*" >&2; }

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Runs a command with its output in a log, which is shown if it fails.
logged() {
    local log=$1
    shift
    "$@" >"$log" 2>&1 || {
        tail -n 40 "$log" >&2
        die "'$1' failed; the whole log is $log"
    }
}

# The Debian mirror that the system's own apt uses.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands the field.
    apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' |
        awk '$2 ~ /^(bookworm|trixie|stable|oldstable)$/ && !seen++ { print $1 }'
}

# private_apt DIR SOURCES-LINE ARGS...: apt-get with its own lists and cache.
private_apt() {
    local dir=$1 line=$2
    shift 2
    mkdir -p "$dir/lists/partial" "$dir/cache" "$dir/parts"
    echo "$line" >"$dir/sources.list"
    apt-get -o "Dir::State::Lists=$dir/lists" -o "Dir::Cache=$dir/cache" \
        -o "Dir::Etc::SourceParts=$dir/parts" \
        -o "Dir::Etc::SourceList=$dir/sources.list" \
        -o APT::Sandbox::User="$(id -un)" "$@"
}
