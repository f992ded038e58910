# shellcheck shell=bash
# What the commands in this folder share: paths, progress, Debian's packages and sources.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
CACHE=${FERRY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ferry}
JOBS=${FERRY_JOBS:-$(nproc)}
export ROOT CACHE JOBS

# The commands in src/bin. Each is built, given a manual page, installed and packaged, for both hosts.
# The number is how far it is optimised: in full, each would take longer than the library, at every change.
readonly TOOLS=(ferry-info:0 ferry-fabric:1)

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

ferry_version() { sed -n '0,/^version = "\(.*\)"/s//\1/p' "$ROOT/Cargo.toml"; }

# write_manual PROGRAM DIR: makes the program's manual page there, from its own help.
write_manual() {
    local name=${1##*/}
    mkdir -p "$2"
    "$1" --help | awk -v name="$name" -v version="$(ferry_version)" -f "$ROOT/packaging/manual.awk" \
        >"$2/$name.1"
}

# build_rust DIR: makes ferry.h and ferry_rust.obj there, and the tools in tools/bin and tools/man1. In that
# object only ferry_* is global, so that its copy of Rust's runtime cannot clash with that of a Rust program.
build_rust() {
    local stage=$1 target=${CARGO_TARGET_DIR:-$ROOT/target} tool
    local release=$target/release cargo_rustc=(cargo rustc --release --locked --target-dir "$target")
    cd "$ROOT"
    for tool in "${TOOLS[@]}"; do
        "${cargo_rustc[@]}" --bin "${tool%:*}" -- -C "opt-level=${tool#*:}" -C strip=symbols
        tool=${tool%:*}
        install -D --target-directory "$stage/tools/bin" "$release/$tool"
        write_manual "$release/$tool" "$stage/tools/man1"
    done
    "${cargo_rustc[@]}" --lib --crate-type staticlib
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

download_packages() {
    local folder=$1 needed archive
    shift
    rm -rf "$folder.part"
    mkdir -p "$folder.part/archives"
    cd "$folder.part/archives"
    private_apt --simulate --no-install-recommends install "$@" >plan
    mapfile -t needed < <(awk '$1 == "Inst" { print $2 }' plan)
    private_apt download "$@" "${needed[@]}"
    mkdir -p ../usr/{bin,lib,sbin}
    ln -s usr/{bin,lib,sbin} ..
    for archive in *.deb; do
        dpkg-deb --fsys-tarfile "$archive" | tar --extract --keep-directory-symlink --directory ..
    done
    cd /
    rm -r "$folder.part/archives"
    mv -T "$folder.part" "$folder"
}

# unpacked_packages PACKAGE...: prints a folder that holds their files, and those of what they need and this
# machine lacks. Nothing is installed, so no daemon starts and no alternative changes.
unpacked_packages() (
    folder=$CACHE/unpacked/$(echo "$*" | digest)
    lock "$CACHE/unpacked"
    [[ -d $folder ]] || step "Downloading $*" download_packages "$folder" "$@"
    printf '%s\n' "$folder"
)

digest() { sha256sum | cut -c1-16; }

# A folder that the user named, which need not exist.
absolute() { realpath --canonicalize-missing --no-symlinks -- "${1/#\~\//$HOME/}"; }

# Any text as a string literal of C, or of Tcl.
c_string() { printf '"%s"' "$(printf %s "$1" | od -An -v -to1 | tr -d '\n' | tr ' ' '\134')"; }
tcl_string() { printf '"%s"' "$(printf %s "$1" | LC_ALL=C sed -z 's/[][\\"${}]/\\&/g; s/\n/\\n/g')"; }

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
