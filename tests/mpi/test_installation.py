"""The installed MPICH as build systems see it, and what the commands that make it refuse."""

import re

import pytest
from pytest import mark

from commands import attempt, from_ci_library, output_of
from harness import MPICH, ROOT, built
from open_mpi import PREFIX as OPEN_MPI

pytestmark = mark.tcp

HERE = ROOT / "tests/mpi"
C_SOURCE = ["-I", HERE, HERE / "programs/traffic.c"]
PATCHES = sorted((ROOT / "c_shim/patches").glob("*.patch"))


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


def in_module(prefix, name):
    """The words that run a command after `module load`."""
    script = 'eval "$(MODULEPATH=$0 modulecmd sh load "$1")"; shift; exec "$@"'
    return ["sh", "-c", script, prefix / "share/modulefiles", name]


def test_the_module_of_mpich():
    script = "command -v mpicc; pkg-config --variable prefix mpich; echo $LD_LIBRARY_PATH; echo $MANPATH"
    found = output_of(
        *in_module(MPICH, "ferry/mpich"), "sh", "-c", script, LD_LIBRARY_PATH="/a", MANPATH="/b"
    )
    # An empty entry stands for the system's manual pages.
    assert found.split() == [f"{MPICH}/bin/mpicc", f"{MPICH}", f"{MPICH}/lib:/a", f"{MPICH}/share/man:/b:"]


def test_the_module_of_open_mpi():
    launch = [
        "mpiexec.openmpi",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "plm",
        "isolated",
        "-n",
        2,
    ]
    program = [built("openmpi/programs/datatypes"), "lower_bounds"]
    done = attempt(*in_module(OPEN_MPI, "ferry/openmpi"), *launch, *program, OMPI_MCA_mtl_ferry_stats=1)
    assert done.returncode == 0 and re.search("ferry_shm_messages=[1-9]", done.stderr), done


@mark.parametrize(
    ("prefix", "tool"), [(MPICH, "ferry-info"), (MPICH, "ferry-run"), (OPEN_MPI, "ferry-info")], ids=str
)
def test_a_manual_page_has_every_word_of_the_help(prefix, tool):
    page = (prefix / f"share/man/man1/{tool}.1").read_text()
    words = set(
        re.findall(r"[\w-]+", page.replace(r"\-", "-").replace(r"\(aq", "'").replace(r"\(ga", "`").lower())
    )
    assert set(re.findall(r"[\w-]+", output_of(prefix / "bin" / tool, "--help").lower())) - words == {"usage"}


def test_any_prefix_stays_text_in_c_and_in_a_module(tmp_path):
    prefix = "/a b/\"'\\n ??/ $HOME [exit] {é`%s\n1"
    (tmp_path / "show.c").write_text("#include <stdio.h>\nint main(void) { fputs(PREFIX, stdout); }\n")
    literal = from_ci_library("c_string", prefix)
    output_of("cc", "-trigraphs", f"-DPREFIX={literal}", tmp_path / "show.c", "-o", tmp_path / "show")
    assert output_of(tmp_path / "show") == prefix
    (tmp_path / "show.tcl").write_text(f"puts -nonewline {from_ci_library('tcl_string', prefix)}")
    assert output_of("tclsh", tmp_path / "show.tcl") == prefix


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


@mark.parametrize(
    ("words", "cause"),
    [
        (["rpm"], "unknown argument rpm"),
        (["--output"], "--output needs a value"),
        (["--mpich-source", "absent.tar.gz"], "absent.tar.gz is not a file"),
        (["--output=/dev/null/dist"], "cannot write to /dev/null/dist"),
    ],
)
def test_deb_names_bad_input(refusal, words, cause):
    assert cause in refusal("deb", *words)
