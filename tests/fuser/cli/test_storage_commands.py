import io
import os
import struct
from pathlib import Path

import pytest
import torch

import fuser
from fuser.cli.main import main
from fuser.storage import bundles

SAMPLES = Path(__file__).parents[1] / "storage" / "samples"
WINDOW = SAMPLES / "window.json"


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        assert main([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main([str(argument) for argument in arguments]) != 0
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Starts afresh with a cache of this name."""

    def start(name, megabytes=64):
        monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / name))
        monkeypatch.setenv("FUSER_CACHE_SIZE_MB", str(megabytes))
        fuser.reset()
        return tmp_path / name

    return start


def serve():
    fuser.FusionDefinition.load(WINDOW).execute([torch.randn(4, 20), 2, -1])
    return fuser.stats().kernels_compiled, fuser.stats().disk_hits


@pytest.mark.parametrize(
    "command",
    ["show", "doctor", "cache", *(f"cache {a}" for a in ("info", "clear", "export", "import"))],
)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert f"usage: python -m fuser {command}" in capsys.readouterr().out


def test_a_bundle_spares_another_machine_its_compiles(cli, machine, tmp_path):
    machine("builder")
    serve()
    cli("show", WINDOW, "4x20", 2, -1, "--target", "hip:gfx942")
    assert "Exported 2 kernels" in cli("cache", "export", tmp_path / "k.bundle")
    machine("server")
    imported = cli("cache", "import", tmp_path / "k.bundle")
    assert "Imported 1 kernel " in imported and "1 skipped" in imported
    assert "1 already there" in cli("cache", "import", tmp_path / "k.bundle")
    assert serve() == (0, 1)
    assert sorted(os.listdir(tmp_path)) == ["builder", "k.bundle", "server"]


def test_the_sample_bundle_is_read_and_skipped_as_foreign(cli, machine):
    machine("cache")
    imported = cli("cache", "import", SAMPLES / "sample.bundle")
    assert "Imported 0 kernels" in imported and "1 skipped" in imported


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: b"", "not a bundle"),
        (lambda d: b"PK\3\4" + d, "not a bundle"),
        (lambda d: d[:8] + struct.pack("<I", 2) + d[12:], "version 2"),
        (lambda d: d[: len(d) // 2], "cut short"),
        (lambda d: d[:-4], "cut short"),
        (lambda d: d + b"\n", "after its end"),
        (lambda d: d[:-4] + struct.pack("<I", 2**31), "larger than 64 MB"),
        (lambda d: d[:-99] + bytes([d[-99] ^ 1]) + d[-98:], "checksum"),
    ],
)
def test_a_bad_bundle_imports_nothing(damage, message, cli, refusal, machine, tmp_path):
    machine("builder")
    serve()
    bundle = tmp_path / "k.bundle"
    cli("cache", "export", bundle)
    bundle.write_bytes(damage(bundle.read_bytes()))
    server = machine("server")
    assert message in refusal("cache", "import", bundle)
    assert not server.exists()


def test_a_key_that_is_a_path_is_refused(refusal, machine, tmp_path):
    from codegen.target import CompiledKernel
    from fuser.service.targets import target_named
    from fuser.storage import entries

    entry = entries.encode("../../outside", CompiledKernel("k", "", b"", target_named("cpu")))
    prefix = bundles.MAGIC + struct.pack("<II", bundles.VERSION, len(entry))
    (tmp_path / "k.bundle").write_bytes(prefix + entry + bytes(4))
    machine("cache")
    assert "malformed" in refusal("cache", "import", tmp_path / "k.bundle")
    assert os.listdir(tmp_path) == ["k.bundle"]


def test_missing_files_and_a_cache_that_is_off_are_one_line_errors(refusal, machine, tmp_path):
    machine("cache")
    assert "nowhere" in refusal("cache", "import", tmp_path / "nowhere")
    assert "nowhere/k" in refusal("cache", "export", tmp_path / "nowhere" / "k")
    assert "nowhere" in refusal("show", tmp_path / "nowhere")
    machine("cache", 0)
    assert "is off" in refusal("cache", "import", SAMPLES / "sample.bundle")


def test_clear_removes_only_the_caches_own_files(cli, machine):
    root = machine("home")
    serve()
    (entry,) = root.glob("*/*.kernel")
    others = [root / "notes.txt", root / entry.name, entry.parent / "mine.kernel"]
    for other in others:
        other.write_text("keep")
    assert "1 kernel," in cli("cache", "info")
    entry.write_bytes(b"")
    assert "1  damaged" in cli("cache", "info")
    assert "Removed 1 kernel " in cli("cache", "clear")
    assert {path for path in root.rglob("*") if path.is_file()} == set(others)
    assert "0 kernels" in cli("cache", "info")


@pytest.mark.parametrize("shape", ["8x64", "8,64", "[8, 64]"])
def test_show_prints_the_key_the_graph_and_the_kernel(shape, cli):
    out = cli("show", WINDOW, shape, 2, -1)
    assert "stop of axis 1: negative" in out and "softmax(" in out and "@entry_point" in out


def test_show_compiles_for_a_gpu_and_lists_the_inputs(cli):
    assert "@triton.jit" in cli("show", WINDOW, "8x64", 2, -1, "--target", "cuda:sm_90")
    assert "x: float32[?, ?]\na: int64" in cli("show", WINDOW)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["8x64"], "expected 3 inputs"),
        (["8", "0", "1"], "must have rank 2"),
        (["8xN", "0", "1"], "'8xN' is not a shape"),
        (["9" * 30 + "x2", "0", "1"], "is not a shape"),
        (["8x64", "0.5", "1"], "'0.5' is not a value for `a: int64`"),
        (["8x64", "0", "1", "--target", "tpu"], "'tpu'"),
    ],
)
def test_show_names_a_bad_example(arguments, message, refusal):
    assert message in refusal("show", WINDOW, *arguments)


def test_doctor_reports_and_leaves_the_cache_alone(cli, machine):
    root = machine("cache")
    out = cli("doctor")
    for text in (torch.__version__, "ran a test fusion", "Threads", str(root), "of 64 MB"):
        assert text in out
    assert not root.exists()


@pytest.mark.parametrize(
    "command", ["", "nope", "cache", "cache info more", "demo --calls x", "show a.json --nope"]
)
def test_a_mistake_in_the_command_gets_one_line(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("See --help.")


def test_show_takes_options_anywhere(cli):
    expected = cli("show", WINDOW, "8x64", 2, -1, "--target", "cpu")
    assert cli("show", WINDOW, "--target", "cpu", "8x64", 2, -1) == expected
    assert cli("show", WINDOW, "8x64", "--target", "cpu", 2, -1) == expected


def test_a_target_that_is_no_name_is_refused():
    with pytest.raises(fuser.FuserError, match="`target` must be"):
        fuser.FusionDefinition.load(WINDOW).compile([torch.randn(4, 20), 2, -1], target=90)


@pytest.fixture
def scaled(tmp_path):
    with fuser.FusionDefinition(name="échelle") as fd:
        fd.add_output(fd.define_tensor([-1]) * fd.define_scalar())
    fd.save(tmp_path / "scaled.json")
    return tmp_path / "scaled.json"


@pytest.mark.parametrize("number", ["-1e-3", "-inf", "-.5"])
def test_show_takes_any_negative_float(number, scaled, cli):
    assert "Kernel 1 of 1" in cli("show", scaled, 8, number)


def test_a_name_that_the_terminal_cannot_show_is_escaped(scaled, monkeypatch):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["show", str(scaled)]) == 0
    assert rb"\xe9chelle" in stdout.buffer.getvalue()


def test_a_reader_that_stops_early_gets_no_complaint(monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as stdout, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stdout)
        assert main(["show", str(WINDOW)]) == 1
    assert not capsys.readouterr().err


def test_a_folder_or_a_pipe_in_place_of_a_bundle_is_named(refusal, machine, tmp_path):
    machine("cache")
    assert refusal("cache", "import", tmp_path) == f"fuser cache: '{tmp_path}': Is a directory."
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(pipe, "r+b", buffering=0):
        assert "not a pipe" in refusal("cache", "import", pipe)
