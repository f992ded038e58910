# shellcheck shell=bash
# What the commands in this folder share: paths, progress, Debian's packages and sources.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
CACHE=${FERRY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ferry}
JOBS=${FERRY_JOBS:-$(nproc)}
export ROOT CACHE JOBS

say() { printf '%s\n' "$*" >&2; }

die() {
    say "${0##*/}: $*"
    exit 1
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

# step TITLE COMMAND...: runs a long command quietly, and shows the end of its log if it fails.
step() {
    local title=$1 start=$SECONDS log status
    shift
    mkdir -p "$CACHE/logs"
    log=$(mktemp "$CACHE/logs/XXXXXX.log")
    say "==> $title"
    # A subshell outside any condition, so that errexit holds inside a function too.
    set +e
    (
        set -e
        "$@"
    ) >"$log" 2>&1 </dev/null
    status=$?
    set -e
    if ((status != 0)); then
        tail -n 40 "$log" >&2
        die "failed: $title (the whole log is $log)"
    fi
    rm -f "$log"
    ((SECONDS - start < 10)) || say "    took $((SECONDS - start)) s"
}

# Installs the Debian packages that are missing, or names them if this user may not.
# On other distributions the tool that misses something says so.
need_packages() {
    command -v dpkg-query >/dev/null || return 0
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == *installed* &&
        $(dpkg-query -W -f '${db:Status-Status}\n' "$package") != *not-installed* ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || die "packages are missing. As root, run: apt-get install ${missing[*]}"
    step "Installing ${missing[*]}" install_packages "${missing[@]}"
}

install_packages() {
    # One unreachable third-party source must not stop the install from the others.
    apt-get update || true
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "$@"
}

need_rust() {
    command -v cargo >/dev/null || PATH=$HOME/.cargo/bin:$PATH
    command -v cargo >/dev/null || die "cargo is missing. Install Rust 1.88 or newer: https://rustup.rs"
    need_packages build-essential pkg-config libclang-dev libibverbs-dev librdmacm-dev
}

# build_rust DIR: makes ferry-info, ferry.h and ferry_rust.obj there. In that object only ferry_* is global,
# so that its copy of Rust's runtime cannot clash with that of a Rust program.
build_rust() {
    local stage=$1 target=${CARGO_TARGET_DIR:-$ROOT/target}
    local release=$target/release cargo_rustc=(cargo rustc --release --locked --target-dir "$target")
    cd "$ROOT"
    # Optimising the tool would take longer than optimising the library, at every change.
    "${cargo_rustc[@]}" --bin ferry-info -- -C opt-level=0 -C strip=symbols
    "${cargo_rustc[@]}" --lib --crate-type staticlib
    cp "$release/ferry-info" "$stage"
    cp "$release/ferry.h" "$stage"
    nm --defined-only --extern-only "$release/libferry.a" 2>/dev/null |
        awk '$3 ~ /^ferry_/ { print $3 }' >"$stage/exports"
    local roots
    mapfile -t roots < <(sed 's/^/--undefined=/' "$stage/exports")
    # The header hides only what a shim calls, and neither shim calls everything.
    sed 's/^/.hidden /' "$stage/exports" | as --noexecstack -o "$stage/hidden.o"
    ld --relocatable --gc-sections --force-group-allocation "${roots[@]}" "$stage/hidden.o" "$release/libferry.a" \
        -o "$stage/all.o"
    objcopy --keep-global-symbols "$stage/exports" --strip-debug \
        --remove-section .llvmbc --remove-section .llvmcmd "$stage/all.o" "$stage/ferry_rust.obj"
}

# apt-get on private lists of this machine's own binary and source repositories. It needs no root,
# and leaves the system's lists alone. The first call in a run brings the lists up to date.
private_apt() {
    local state=$CACHE/apt
    local options=(
        -oDir::Etc::SourceList=/dev/null "-oDir::Etc::SourceParts=$state/sources"
        "-oDir::State::Lists=$state/lists" "-oDir::Cache=$state/cache" -oAPT::Sandbox::User="$(id -un)"
    )
    if [[ ! ${private_apt_is_fresh-} ]]; then
        mkdir -p "$state"/{sources,lists/partial,cache}
        # shellcheck disable=SC2016 # these are apt's placeholders
        apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' |
            sort -u | sed 's/.*/deb &\ndeb-src &/' >"$state/sources/all.list"
        apt-get "${options[@]}" update || true
        private_apt_is_fresh=1
    fi
    apt-get "${options[@]}" "$@"
}

download_source() {
    local folder=$CACHE/sources/$1
    rm -rf "$folder.part"
    mkdir -p "$folder.part"
    (cd "$folder.part" && private_apt source --download-only "$1")
    mv -T "$folder.part" "$folder"
}

# source_package NAME: prints the path of the upstream archive in the distribution's source package.
source_package() {
    [[ -d $CACHE/sources/$1 ]] || step "Downloading the source package of $1" download_source "$1"
    local archives=("$CACHE/sources/$1/$1"_*.orig.tar.[gxb]z*)
    printf '%s\n' "${archives[0]}"
}

digest() { sha256sum | cut -c1-16; }

# Holds a lock on a folder until the script ends, so that two runs do not build in it at once.
lock() {
    local descriptor
    mkdir -p "$1"
    exec {descriptor}>"$1/.lock"
    flock -n "$descriptor" || {
        say "==> Waiting for another run that uses $1"
        flock "$descriptor"
    }
}

# Sets MPICH to an installation with ferry: the one that FERRY_MPICH names, as it is, or else
# target/mpich, brought up to date. MPICH_BUILD is the folder in the cache that it was built in.
need_mpich() {
    MPICH=${FERRY_MPICH:-$ROOT/target/mpich}
    if [[ ! ${FERRY_MPICH-} ]]; then
        need_packages gfortran
        "$ROOT/ci/install" --prefix "$MPICH"
    fi
    [[ -f $MPICH/share/ferry/build ]] || die "$MPICH was not installed by ci/install"
    MPICH_BUILD=$(head -n 1 "$MPICH/share/ferry/build")
    export MPICH MPICH_BUILD FERRY_MPICH=$MPICH
}

# Sets OPENMPI to target/openmpi, which holds the component for Debian's Open MPI, brought up to date.
need_openmpi() {
    OPENMPI=${FERRY_OPENMPI:-$ROOT/target/openmpi}
    [[ ${FERRY_OPENMPI-} ]] || "$ROOT/ci/openmpi" --prefix "$OPENMPI" >/dev/null
    export OPENMPI FERRY_OPENMPI=$OPENMPI
}
