"""Programs that were built for another MPICH. That one is a decoy here, which ends whoever loads it."""

import os
import shutil
import sys

import pytest
from pytest import mark

from commands import attempt, output_of
from harness import MPICH, ROOT, built

pytestmark = mark.tcp

HERE = ROOT / "tests/mpi"
FERRY_RUN = MPICH / "bin/ferry-run"
DECOY_STATUS = 99
DEBIAN, UPSTREAM = "libmpich", "libmpi"
RPATH, RUNPATH = "--disable-new-dtags", "--enable-new-dtags"
SOURCES = {
    "c": ("cc", HERE / "programs/traffic.c", [""]),
    "c++": ("c++", HERE / "linking/sum.cpp", ["cxx", ""]),
    "fortran": ("gfortran", HERE / "linking/sum.f90", ["fort", ""]),
}
FROM_PYTHON = """
import ctypes, sys
mpi = ctypes.CDLL(sys.argv[1])
WORLD = 0x44000000
sys.exit(mpi.MPI_Init(None, None) or mpi.MPI_Barrier(WORLD) or mpi.MPI_Finalize())
"""


def compile_text(text, output, *options):
    source = output.with_name(f"{output.name}.c")
    source.write_text(text)
    output_of("cc", source, "-o", output, *options)
    return output


def decoy(path, symbols=()):
    text = "".join(f"void {symbol}(void) {{}}\n" for symbol in symbols)
    text += "#include <unistd.h>\n"
    text += f"__attribute__((constructor)) static void end(void) {{ _exit({DECOY_STATUS}); }}"
    return compile_text(text, path, "-shared", "-fPIC", f"-Wl,-soname,{path.name}")


class OtherMpich:
    """Decoys that have what the programs need, by upstream's names and by Debian's."""

    def __init__(self, folder):
        self.folder = folder
        for language, (compiler, source, suffixes) in SOURCES.items():
            compiled = folder / f"{language}.o"
            output_of(compiler, "-c", "-fPIC", "-I", HERE, "-I", MPICH / "include", source, "-o", compiled)
            needed = output_of("nm", "--undefined-only", "--format=just-symbols", compiled).split()
            for stem in DEBIAN, UPSTREAM:
                decoy(folder / f"{stem}{suffixes[0]}.so.12", [it for it in needed if "MPI" in it.upper()])

    def link(self, program, language="c", stem=DEBIAN, tag=RPATH):
        compiler, _, suffixes = SOURCES[language]
        libraries = [self.folder / f"{stem}{suffix}.so.12" for suffix in suffixes]
        flags = f"-Wl,{tag},-rpath,{self.folder},--no-as-needed"
        output_of(compiler, self.folder / f"{language}.o", flags, *libraries, "-o", program)
        return program


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return OtherMpich(tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="module")
def program(other):
    return other.link(other.folder / "program")


def assert_on_ferry(result):
    assert result.total("eager_messages") > 0 and result.log("warn") == []


def refusal(*words, status=126):
    done = attempt(FERRY_RUN, *words)
    assert done.returncode == status and done.stdout == "", done
    return done.stderr


@mark.parametrize("tag", [RPATH, RUNPATH])
@mark.parametrize("stem", [DEBIAN, UPSTREAM])
@mark.parametrize("language", SOURCES)
def test_it_replaces_the_other_mpich(mpi, other, tmp_path, language, stem, tag):
    program = other.link(tmp_path / "a program", language, stem, tag)
    assert attempt(program).returncode == DECOY_STATUS
    assert_on_ferry(mpi.run(program, "exchange", inner=[FERRY_RUN]))


@mark.parametrize("language", SOURCES)
def test_debians_names_need_only_the_library_path(mpi, other, tmp_path, language):
    program = other.link(tmp_path / "program", language, DEBIAN, RUNPATH)
    assert_on_ferry(mpi.run(program, "exchange", env={"LD_LIBRARY_PATH": MPICH / "lib"}))


def test_outside_the_launcher_and_twice(mpi, program):
    assert_on_ferry(mpi.run(program, "exchange", outer=[FERRY_RUN]))
    assert_on_ferry(mpi.run(program, "exchange", outer=[FERRY_RUN], inner=[FERRY_RUN]))


def test_a_script_gets_this_launcher_and_names_on_the_path(mpi, program, tmp_path):
    (tmp_path / "mpiexec").symlink_to("/bin/false")
    (tmp_path / "job").write_text("#!/bin/sh\nmpiexec -hosts 127.0.0.1 -n 2 program exchange\n")
    (tmp_path / "job").chmod(0o755)
    (tmp_path / "linked").symlink_to(FERRY_RUN)
    path = f"{tmp_path}:{program.parent}:{os.environ['PATH']}"
    # The script stands in for the harness's own mpiexec, and ignores its arguments.
    assert_on_ferry(mpi.run(program, outer=["env", f"PATH={path}", "linked", "job"]))


def test_a_name_in_the_working_directory(mpi, program, tmp_path):
    shutil.copy(program, tmp_path / "here")
    assert_on_ferry(mpi.run(program, inner=["sh", "-c", 'exec "$0" here exchange', FERRY_RUN]))


@mark.parametrize("by_path", [False, True])
def test_python_loads_it_later(mpi, other, tmp_path, by_path):
    library = other.folder / "libmpi.so.12"
    if not by_path:
        flags = f"-Wl,--no-as-needed,{RPATH},-rpath,{other.folder}"
        library = compile_text("", tmp_path / "module.so", "-shared", flags, library)
    assert attempt(sys.executable, "-c", FROM_PYTHON, library).returncode == DECOY_STATUS
    assert_on_ferry(mpi.run(sys.executable, "-c", FROM_PYTHON, library, inner=[FERRY_RUN]))


def test_a_preloaded_profiler_comes_first_and_has_its_storage(mpi, program, tmp_path):
    text = """
        #include <stdio.h>
        /* More than jemalloc has. */
        __thread char storage[4096] __attribute__((tls_model("initial-exec"))) = "profiled";
        int PMPI_Finalize(void);
        int MPI_Finalize(void) { puts(storage); return PMPI_Finalize(); }
    """
    profiler = compile_text(text, tmp_path / "profiler.so", "-shared", "-fPIC")
    result = mpi.run(program, "exchange", inner=["env", f"LD_PRELOAD={profiler}", FERRY_RUN])
    assert result.stdout.count("profiled") == 2


def test_arguments_status_and_environment_are_the_programs_own():
    words = ["two words", "", "*", "$(echo x)", "--help", "a\nb"]
    done = attempt(
        FERRY_RUN,
        "--",
        "sh",
        "-c",
        'printf "<%s>" "$@" "$file$home"; exit 7',
        "sh",
        *words,
        file="f",
        home="h",
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "".join(f"<{it}>" for it in [*words, "fh"]), "")


def test_a_process_that_wants_no_mpi_gets_none():
    assert "libmpi" not in output_of(FERRY_RUN, "cat", "/proc/self/maps")


def test_the_handle_conversions_are_functions(mpi):
    mpi.run("programs/conversions", "handles")


def test_it_names_every_missing_symbol(tmp_path):
    newer = decoy(tmp_path / "libmpi.so.12", ["MPI_Future", "MPIX_Later", "mpi_future_"])
    text = """
        void MPI_Future(void), MPIX_Later(void), mpi_future_(void), MPI_Optional(void) __attribute__((weak));
        int main(int count, char **words) {
            if (count > 1) { MPI_Future(); MPIX_Later(); mpi_future_(); MPI_Optional(); }
            return 0;
        }
    """
    program = compile_text(text, tmp_path / "program", newer, f"-Wl,-z,lazy,{RPATH},-rpath,{tmp_path}")
    module = compile_text(text, tmp_path / "module.so", "-shared", "-fPIC", newer)
    for message in refusal(program), refusal("--check", module):
        assert set(message.partition("lacks:")[2].split()) == {"MPI_Future", "MPIX_Later", "mpi_future_"}
    output_of(FERRY_RUN, "--no-check", program)
    assert "undefined symbol: MPI_Future" in refusal("--no-check", program, "call", status=127)


def test_check_starts_nothing(program):
    assert output_of(FERRY_RUN, "--check", program) == f"{program}: this MPICH lacks nothing that it needs\n"


def test_a_program_for_open_mpi():
    program = built("openmpi/programs/sizes")
    assert f"{program} asks for libmpi.so.40, so it was built for Open MPI" in refusal(program)
    assert "built for Open MPI" in refusal("sh", "-c", '"$0"', program, status=127)


@mark.parametrize(
    ("library", "cause"),
    [
        ("libmpich.so.10", "does not have MPICH's ABI"),
        ("libmpi_abi.so.1", "the standard ABI"),
        ("libmpi_helper.so.1", "needs libmpi_helper.so.1, which the loader cannot find"),
    ],
)
def test_a_library_that_it_cannot_supply(tmp_path, library, cause):
    needed = decoy(tmp_path / library)
    assert cause in refusal(
        compile_text("int main(void) {}", tmp_path / "program", "-Wl,--no-as-needed", needed)
    )


def test_static_programs(mpi, tmp_path):
    static = compile_text("int main(void) {}", tmp_path / "static", "-static")
    assert "is statically linked" in refusal(static)
    output_of(FERRY_RUN, "--no-check", static)

    with_ferry, without = tmp_path / "with-ferry", tmp_path / "without"
    output_of(MPICH / "bin/mpicc", "-static-mpi", "-I", HERE, SOURCES["c"][1], "-o", with_ferry)
    assert_on_ferry(mpi.run(with_ferry, "exchange", inner=[FERRY_RUN]))
    without.write_bytes(with_ferry.read_bytes().replace(b"FERRY", b"OTHER"))
    without.chmod(0o755)
    assert "has its own MPI, statically linked" in refusal(without)


@mark.parametrize(
    ("words", "status", "cause"),
    [
        ([], 2, "which program should run?"),
        (["-n", "4"], 2, "unknown option -n"),
        (["no such %s program"], 127, "no such %s program is not on the PATH"),
        (["./absent"], 127, "./absent does not exist"),
        ([HERE], 126, "is not a file"),
        ([HERE / "check.h"], 126, "is not executable"),
        (["--check", HERE / "check.h"], 126, "is not a binary"),
    ],
)
def test_bad_input(words, status, cause):
    assert cause in refusal(*words, status=status)
