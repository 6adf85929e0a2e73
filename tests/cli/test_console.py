"""How every command handles signals, console failures, exhausted memory and concurrently created files."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from taichi_ddgs.cli.console import Command, check_output_path
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host import interrupts
from taichi_ddgs.host.atomic import remove_partial_files, replace_file_atomically
from taichi_ddgs.host.naming import create_numbered_directory, list_numbered_paths

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")
PROGRAM = """
import os, pathlib, signal, sys, click
from taichi_ddgs.cli.console import ProgressBars, Command, preload_pycolmap
from taichi_ddgs.cli.streams import print_result

@click.command(cls=Command)
def main():
    sys.stdin.read()
    with ProgressBars() as bars:
        click.echo("caf\\udce9 \\u51fa")
        {statement}
        bars("Working", 1, 2)
        click.echo("warning", err=True)
    pathlib.Path("finished").touch()

main()
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_callback(callback):
    return CliRunner().invoke(Command("test", callback=callback), catch_exceptions=False)


def start_program(statement="pass", **options):
    """The program blocks until its standard input is closed."""
    command = [sys.executable, "-c", PROGRAM.format(statement=statement)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, **{"stdout": subprocess.PIPE} | options)


@pytest.mark.parametrize("signal_number", SIGNALS)
def test_a_signal_removes_temporary_files_and_exits_with_130(signal_number):
    def write_file():
        with replace_file_atomically(Path("output")) as partial_path:
            partial_path.touch()
            signal.raise_signal(signal_number)

    previous_handler = signal.getsignal(signal_number)
    result = run_callback(write_file)
    assert (result.exit_code, result.output) == (130, "Interrupted.\n")
    assert not list(Path().iterdir()) and signal.getsignal(signal_number) == previous_handler


@pytest.mark.parametrize(("duplicate_seconds", "expected_count"), [(60, 2), (-1, 1)])
def test_only_a_later_second_signal_stops_a_deferred_block(monkeypatch, duplicate_seconds, expected_count):
    monkeypatch.setattr(interrupts, "_DUPLICATE_SECONDS", duplicate_seconds)
    observations = []
    with pytest.raises(KeyboardInterrupt), interrupts.defer_interrupts():
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
            observations.append(interrupts.is_interrupted())
    assert observations == [True] * expected_count and not interrupts.is_interrupted()


@posix_only
def test_ignored_sighup_stays_ignored():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert run_callback(lambda: signal.raise_signal(signal.SIGHUP)).exit_code == 0
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


@posix_only
def test_sigterm_is_handled_while_pycolmap_is_imported():
    # The hook runs for the imports that follow the extension module, when glog's handler is installed.
    hook = "lambda event, _: event == 'import' and 'pycolmap._core' in sys.modules and os.kill(os.getpid(), 15)"
    process = start_program(f"sys.addaudithook({hook}); preload_pycolmap()")
    process.communicate()
    assert process.returncode == 130


def test_work_completes_after_the_reader_of_a_pipe_exits():
    with start_program("print_result('scores')", stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert process.returncode == 0 and Path("finished").exists()


@posix_only
def test_work_completes_after_the_terminal_closes():
    controller, terminal = os.openpty()
    with start_program(stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        os.close(controller)
    assert process.returncode == 0 and Path("finished").exists()


@posix_only
def test_work_completes_without_standard_streams():
    with start_program(preexec_fn=lambda: os.closerange(1, 3)) as process:
        pass
    assert process.returncode == 0 and Path("finished").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(("statement", "expected_status"), [("pass", 0), ("print_result('scores')", 1)])
def test_a_full_log_disk_fails_only_a_command_whose_result_is_lost(statement, expected_status):
    with (
        Path("/dev/full").open("w") as full_device,
        start_program(statement, stdout=full_device, stderr=full_device) as process,
    ):
        pass
    assert process.returncode == expected_status


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [("cp1252", rb"caf\udce9 \u51fa"), ("ascii", rb"caf\udce9 \u51fa"), ("utf-8:strict", r"caf\udce9 出".encode())],
)
def test_unencodable_characters_are_escaped(encoding, expected):
    process = start_program(env=os.environ | {"PYTHONIOENCODING": encoding})
    assert process.communicate()[0].strip() == expected and process.returncode == 0


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("[host_memory_pool.cpp:allocate_raw_memory@62] Virtual memory allocation (4294967296 B) failed."),
        RuntimeError("[cuda_driver.h:operator()@92] CUDA Error CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
        RuntimeError("can't start new thread"),
        ImportError("libopenblas.so: failed to map segment from shared object"),
    ],
)
def test_exhausted_memory_is_reported_in_one_line(error, is_wrapped):
    def allocate():
        if is_wrapped:
            raise DdgsError("Taichi cannot start") from error
        raise error

    result = run_callback(allocate)
    assert result.exit_code == 1 and result.output.startswith("Error: out of memory")
    assert result.output.count("\n") == 1 and "@" not in result.output


def test_unexpected_exception_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        run_callback(lambda: click.echo(1 / 0))


@pytest.mark.parametrize(
    ("overwrite", "expected"), [(False, {"a.txt": "existing", "a-2.txt": "output"}), (True, {"a.txt": "output"})]
)
def test_a_file_that_appears_during_the_work_is_replaced_only_with_overwrite(overwrite, expected):
    def write_file():
        check_output_path(Path("a.txt"), overwrite)
        Path("a.txt").write_text("existing")
        with replace_file_atomically(Path("a.txt")) as partial_path:
            partial_path.write_text("output")

    assert ("saved as a-2.txt" in run_callback(write_file).output) != overwrite
    assert {path.name: path.read_text() for path in Path().iterdir()} == expected


def test_the_partial_files_of_a_running_process_are_kept():
    in_progress = Path(f".partial-{os.getppid()}-scene.spz")
    in_progress.touch()
    Path(".partial-999999999-frames/nested").mkdir(parents=True)
    remove_partial_files(Path())
    assert list(Path().iterdir()) == [in_progress]


def test_user_files_that_resemble_partial_files_are_kept():
    Path(".partial-notes").touch()
    remove_partial_files(Path())
    assert Path(".partial-notes").exists()


def test_numbered_directory_follows_the_highest_existing_number():
    for name in ("scan.v2", "scan.v2-1", "scan.v2-10", "scan.v2-9", "scan.v2-old", "scanxv2-20"):
        Path(name).mkdir()
    assert list(list_numbered_paths(Path("scan.v2")).values()) == [Path(f"scan.v2{end}") for end in ("", "-9", "-10")]
    assert create_numbered_directory(Path("scan.v2")) == Path("scan.v2-11")


@pytest.mark.parametrize("module", ["train", "mesh"])
def test_help_does_not_import_numpy(module):
    program = f"import sys; sys.modules['numpy'] = None; from taichi_ddgs.cli.{module} import main; main()"
    assert b"Usage:" in subprocess.check_output([sys.executable, "-c", program, "--help"])
