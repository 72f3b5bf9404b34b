# shellcheck shell=bash disable=SC2034
# Paths and helpers that the scripts share.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=$root/build
# Slow products that outlive a checkout: QEMU's tree, guests, Python tools.
cache=${HALITE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/halite}
venv=$cache/venv

step() { printf '==> %s\n' "$*" >&2; }

warn() { printf '%s: warning: %s\n' "${0##*/}" "$*" >&2; }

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

# os_release FIELD: what /etc/os-release says, such as VERSION_CODENAME.
os_release() { sed -n "s/^$1=//p" /etc/os-release | tr -d '"'; }

# debian_mirror [-security]: the Debian mirror that the system's own apt uses, if any.
# shellcheck disable=SC2120 # Most callers want the main archive.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands the fields.
    apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' |
        awk -v suite="^(bookworm|trixie|stable|oldstable)${1:-}\$" \
            '$2 ~ suite && $3 == "main" && !seen++ { print $1 }'
}

# debian_sources TYPE CODENAME: a sources.list for a release and its updates, on those mirrors.
debian_sources() {
    local entry="$1 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" mirror security
    mirror=$(debian_mirror)
    security=$(debian_mirror -security)
    [ -n "$mirror" ] || return 1
    printf '%s\n' "$entry $mirror $2 main" "$entry $mirror $2-updates main"
    if [ -n "$security" ]; then
        echo "$entry $security $2-security main"
    else
        warn "apt's sources name no security mirror, so Debian's latest fixes may be missing"
    fi
}

# private_apt DIR SOURCES ARGS...: apt-get with its own lists and cache.
private_apt() {
    local dir=$1 sources=$2
    shift 2
    mkdir -p "$dir/lists/partial" "$dir/cache" "$dir/parts"
    echo "$sources" >"$dir/sources.list"
    apt-get -o "Dir::State::Lists=$dir/lists" -o "Dir::Cache=$dir/cache" \
        -o "Dir::Etc::SourceParts=$dir/parts" \
        -o "Dir::Etc::SourceList=$dir/sources.list" \
        -o APT::Sandbox::User="$(id -un)" "$@"
}
