"""The installed MPICH as build systems see it, and what the commands that make it refuse."""

import os
import re
import subprocess

import pytest
from pytest import mark

from harness import MPICH, ROOT

pytestmark = mark.tcp

HERE = ROOT / "tests/mpi"
C_SOURCE = ["-I", HERE, HERE / "programs/traffic.c"]
PATCHES = sorted((ROOT / "c_shim/patches").glob("*.patch"))


def attempt(*words, timeout=120, **env):
    words = [str(word) for word in words]
    return subprocess.run(words, env=os.environ | env, capture_output=True, text=True, timeout=timeout)


def output_of(*words, **env):
    done = attempt(*words, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_runs_on_ferry(mpi, program, **options):
    assert mpi.run(program, "exchange", **options).total("eager_messages") > 0


def test_libmpi_exports_nothing_of_rust():
    symbols = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", MPICH / "lib/libmpi.so")
    assert "MPI_Init" in symbols.split()
    foreign = ("ferry_", "_ZN", "_R", "rust_", "__rust", "__rdl_", "__rg_", "_Unwind_")
    assert [symbol for symbol in symbols.split() if symbol.startswith(foreign)] == []


@mark.parametrize(
    ("wrapper", "source"),
    [
        ("mpicc", C_SOURCE),
        ("mpicxx", [HERE / "linking/sum.cpp"]),
        ("mpifort", [HERE / "linking/sum.f90"]),
    ],
)
def test_compiler_wrappers(mpi, tmp_path, wrapper, source):
    output_of(MPICH / "bin" / wrapper, *source, "-o", tmp_path / "program")
    assert_runs_on_ferry(mpi, tmp_path / "program")


def test_static_mpi(mpi, tmp_path):
    output_of(MPICH / "bin/mpicc", "-static-mpi", *C_SOURCE, "-o", tmp_path / "program")
    assert "libmpi" not in output_of("readelf", "--dynamic", tmp_path / "program")
    assert_runs_on_ferry(mpi, tmp_path / "program")


def test_pkg_config(mpi, tmp_path):
    flags = output_of(
        "pkg-config", "--cflags", "--libs", "mpich", PKG_CONFIG_PATH=str(MPICH / "lib/pkgconfig")
    )
    output_of("cc", *C_SOURCE, *flags.split(), "-o", tmp_path / "program")
    assert_runs_on_ferry(mpi, tmp_path / "program", env={"LD_LIBRARY_PATH": MPICH / "lib"})


def test_cmake(mpi, tmp_path):
    output_of("cmake", "-S", HERE / "linking", "-B", tmp_path / "build", f"-DMPI_HOME={MPICH}")
    output_of("cmake", "--build", tmp_path / "build")
    assert_runs_on_ferry(mpi, tmp_path / "build/program")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def refusal(tmp_path):
    """Runs one of ci's commands, which must fail at once and change nothing, and returns what it said."""

    def run(command, *arguments):
        before = contents(tmp_path)
        done = attempt(ROOT / "ci" / command, *arguments, timeout=20, FERRY_CACHE=str(tmp_path / "cache"))
        assert done.returncode != 0
        assert contents(tmp_path) == before
        return done.stderr

    return run


def bare_release(tree, version):
    (tree / "maint").mkdir(parents=True)
    (tree / "maint/version.m4").write_text(f"m4_define([MPICH_VERSION_m4],[{version}])dnl\n")
    (tree / "configure").touch()
    return tree


# The last is supported, but this tree has none of the files that ferry patches.
@mark.parametrize("version", ["3.4.2", "4.10.1", "6.0", "4.0.2"])
def test_graft_refuses_a_tree_that_it_cannot_serve(refusal, tmp_path, version):
    assert f"MPICH {version}" in refusal("graft", bare_release(tmp_path / "mpich", version))


def releases_of(patch):
    named = re.search(r"^Releases:(.*)", patch.read_text(), re.MULTILINE)
    return named[1].split() if named else ["4.0", "4.1", "4.2", "4.3", "5.0"]


def text_before(hunks):
    """The lines that a file's hunks expect, each hunk at its own line."""
    lines = []
    for line in hunks:
        if line[0] == "@":
            lines += ["other;"] * (int(re.match(r"@@ -(\d+)", line)[1]) - 1 - len(lines))
        elif line[0] in " -":
            lines.append(line[1:])
    return lines


# The tree has only what the patches for its release expect, so graft must also pass over the others.
@mark.parametrize("misfit", PATCHES, ids=lambda patch: patch.stem)
def test_graft_puts_no_hunk_where_the_code_differs(refusal, tmp_path, misfit):
    version = releases_of(misfit)[-1]
    tree = bare_release(tmp_path / "mpich", version)
    for patch in PATCHES:
        if not any(f"{version}.".startswith(f"{release}.") for release in releases_of(patch)):
            continue
        for part in patch.read_text().split("\n--- a/")[1:]:
            name, _, *hunks = part.splitlines()
            lines = text_before(hunks)
            if patch == misfit:
                lines[-1] += " /* changed */"
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            with (tree / name).open("a") as source:
                source.write("other;\n" + "\n".join(lines) + "\nother;\n")
    assert f"{misfit.name} does not fit" in refusal("graft", tree)


def test_graft_refuses_another_folder(refusal, tmp_path):
    assert "not an MPICH source tree" in refusal("graft", tmp_path)


def test_install_refuses_a_prefix_with_a_space(refusal, tmp_path):
    message = refusal("install", "--prefix", tmp_path / "my mpich")
    assert "space" in message and "my mpich" in message
