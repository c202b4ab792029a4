"""Which recording the magics mean, and what they keep."""

from processes import ROOT

import gpuviz


def in_a_shell(bundled):
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    shell = InteractiveShell.instance()

    def run(cell):
        with capture_output() as printed:
            shell.run_cell(cell, store_history=True)
        return printed.stdout

    run("import gc, gpuviz, torch\n%load_ext gpuviz\ngc.disable()\nmine = gpuviz.record('mine.gpuviz')")
    assert "mine.gpuviz: " in run("%gpuviz report")
    run("mine.stop()\n%gpuviz\nearly = torch.empty(1 << 20, device='cuda')\ndel early")
    running = run("%gpuviz report").partition(": ")[0]
    run(f"%gpuviz open {bundled}")
    assert run("%gpuviz report").startswith(running) and run("%gpuviz report mine").count("mine.gpuviz: ") == 1

    run("%gpuviz --cpu\nhost = torch.empty(2 << 20)")
    devices = gpuviz.open(running).report()["devices"] if run("%gpuviz report").startswith(running) else []
    assert [(each["device"], each["peak_allocated"]) for each in devices] == [("cuda:0", 4 << 20), ("cpu", 8 << 20)]

    run("def fail():\n    local = torch.empty(3 << 20, device='cuda')\n    raise ValueError\nfail()")
    run("1 / 0")
    assert "12 MiB was freed" in run("%gpuviz release") and "Nothing to release" in run("%gpuviz release")

    run("%gpuviz stop")
    run("%%gpuviz\nint('ten')")
    run("%gpuviz export cell.gpuviz")
    assert gpuviz.open("cell.gpuviz")._run.traces[0].notes.info["error"].startswith("ValueError: invalid literal")
    run(f"%gpuviz open {bundled}")
    return run("%gpuviz report").startswith(bundled)


def test_report_cpu_release_and_a_cell_that_fails(fake_gpus):
    assert fake_gpus.call(in_a_shell, str(ROOT / "notebooks/gpt2-h100.gpuviz"))


def fitting_a_cell():
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_cell("import torch\n%load_ext gpuviz").raise_error()
    shell.run_cell("%%gpuviz fit rows --capacity 100MiB\nx = torch.empty(rows, 2**18)\ny = x + 1").raise_error()
    return shell.user_ns["rows"], "x" in shell.user_ns


def test_fit_runs_the_cell_as_a_step_and_sets_the_variable(cpu):
    rows, leaves_tensors = cpu.call(fitting_a_cell)
    assert 48 <= rows <= 50 and not leaves_tensors


def lines_of_a_fitted_cell():
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    fit = "%%gpuviz fit rows --capacity 8MiB\nx = torch.empty(rows, 2**18)"
    for cell in ("import torch, gpuviz\nsession = gpuviz.record()", fit):
        shell.run_cell(cell, store_history=True).raise_error()
    blocks = shell.user_ns["session"].allocations().to_pylist()
    return sorted({(block["file"], block["line"]) for block in blocks if block["size"] >= 2**20})


def test_a_fitted_cells_lines_have_its_number(cpu):
    assert cpu.call(lines_of_a_fitted_cell) == [["cell [2]", 2]]


def test_the_path_that_stop_names_is_there_after_exit(cpu):
    cells = ["%load_ext gpuviz", "%gpuviz", "%gpuviz stop"]
    printed = cpu.run("-m", "IPython", "--no-banner", "--HistoryManager.enabled=False", "-c", "\n".join(cells))
    assert gpuviz.open(printed.partition("Recorded to ")[2].strip()).report()["processes"][0]["finished"]


def recording_twice():
    from IPython.core.interactiveshell import InteractiveShell

    from gpuviz.recording.lifecycle import running_jobs

    shell = InteractiveShell.instance()
    shell.run_cell("import gpuviz, torch\n%load_ext gpuviz\nkept = [gpuviz.record('kept.gpuviz')]")
    for name in ("first", "second"):
        shell.run_cell(f"session = gpuviz.record('{name}.gpuviz')\nsession", store_history=True).raise_error()
    shell.run_cell("gpuviz.record('nameless.gpuviz');\n%gpuviz\n%gpuviz stop").raise_error()
    again = shell.run_cell("%gpuviz stop").error_in_exec
    return [job.recording.path.name for job in running_jobs()], str(again)


def test_stop_ends_every_recording_that_the_user_has_no_handle_on(cpu):
    running, error = cpu.call(recording_twice)
    assert running == ["kept.gpuviz", "second.gpuviz"] and "its session's stop()" in error
