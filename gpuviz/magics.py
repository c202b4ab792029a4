"""The IPython magics `%gpuviz` and `%%gpuviz`."""

from __future__ import annotations

import ast
import contextlib
import functools
import shlex
import time
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.display import display

from gpuviz.trials.measure import measure_step
from gpuviz.trials.progress import STEPS
from gpuviz.trials.search import largest_batch

from . import api
from .analysis.report import measurement, variables
from .analysis.report.diff import render
from .capture import controller, process_changes
from .capture.outcome import is_out_of_memory
from .capture.referrers.releasing import is_within_reach, release
from .capture.torch_build import imported_torch
from .errors import GpuvizError
from .recording.job_log import oom_log
from .recording.lifecycle import OwnJob, latest_job, running_jobs
from .terminal import printable, without_urls
from .units import format_size, listed
from .views import oom_card

USAGE = (
    "%gpuviz [--cpu | who | stop | report [PATH] | release | open PATH | export PATH [--redact] | diff A B], "
    "or %%gpuviz [--cpu | measure [--steps N|all] [--capacity SIZE] | fit NAME [--capacity SIZE] [--most N]] "
    "for one cell"
)


def _options(words: list[str], *names: str) -> dict[str, Any]:
    """Each is written as `--name value` or as `--name=value`. A count is given back as a number."""
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given: dict[str, Any] = dict(zip(parts[::2], parts[1::2], strict=False))
    if len(parts) % 2 or given.keys() - set(names) or not given.get("--most", "1").isdecimal():
        raise UsageError(f"cannot understand {shlex.join(words)!r}. Use {USAGE}")
    return {name: int(value) if value.isdecimal() else value for name, value in given.items()}


@magics_class
class GpuvizMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._recording: api.Session | None = None
        self._job: OwnJob | None = None
        self._opened: tuple[float, api.Session] | None = None  # The file that was opened last, and when.
        self._live_widget: Any = None
        self._widgets: list[Any] = []
        self._explained = oom_log.told_up_to
        self._callbacks = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        if process_changes.is_off("ipython_events"):
            self._callbacks = {}
        for event, callback in self._callbacks.items():
            shell.events.register(event, callback)

    def _before_cell(self, info: Any) -> None:
        self._explained = oom_log.told_up_to

    def _after_cell(self, result: Any) -> None:
        """An OOM gets its card even if nothing is being recorded."""
        error, torch = result and result.error_in_exec, imported_torch()
        is_new = oom_log.told_up_to == self._explained and not running_jobs()
        if is_new and is_out_of_memory(error) and torch and torch.cuda.is_initialized():
            oom_log.explain_unrecorded(torch, error, result.execution_count, oom_card.show)

    @line_cell_magic
    def gpuviz(self, line: str, cell: str | None = None) -> None:
        """Watch PyTorch's memory.

        %gpuviz              start recording, and show the live view
        %gpuviz --cpu        the same, with CPU tensors even where there is a GPU
        %gpuviz who          list the variables that hold GPU memory; it needs no recording
        %gpuviz stop         end the recording
        %gpuviz report       print totals, peaks and the largest owners; a PATH or a variable may follow
        %gpuviz release      drop the tensors that only Out[], tracebacks and garbage hold
        %gpuviz open PATH    show a file, a folder of ranks, or `last`
        %gpuviz export PATH  write the recording as .html, .gpuviz, .pickle, .json or .parquet
        %gpuviz diff A B     show which owners account for the change in peak
        %%gpuviz             record and show this cell only
        %%gpuviz measure     run this cell for a few steps, even if it does not fit, and show what they need
        %%gpuviz fit NAME    find the largest batch, by running this cell as one step with the variable NAME set
        """
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            raise UsageError(f"{error}. Use {USAGE}") from None
        try:
            match words:
                case [] | ["--cpu"] if cell is not None:
                    self._profile(cell, cpu=True if words else None)
                case [] | ["--cpu"]:
                    self._watch(cpu=True if words else None)
                case ["measure", *options] if cell is not None:
                    self._measure(cell, options)
                case ["fit", name, *options] if cell is not None and name.isidentifier():
                    self._fit(cell, name, options)
                case ["who"] if cell is None:
                    self._who()
                case ["stop"] if cell is None:
                    self._stop()
                case ["report"] if cell is None:
                    print(api.report_text(self._session()))
                case ["report", name] if cell is None:
                    print(api.report_text(self._named(name)))
                case ["release"] if cell is None:
                    self._release()
                    self._name_the_rest()
                case ["open", path] if cell is None:
                    self._opened = time.monotonic(), (session := api.open(path))
                    api.run_of(session).follow_if_growing()
                    self._show(session)
                case ["export", path] | ["export", path, "--redact"] if cell is None:
                    files = api.export_run(api.run_of(self._session()), path, redact=len(words) > 2)
                    print("Wrote", *map(printable, files))
                case ["diff", a, b] if cell is None:
                    self._diff(a, b)
                case _:
                    raise UsageError(f"cannot understand {without_urls(line.strip())!r}. Use {USAGE}")
        except GpuvizError as error:
            raise UsageError(str(error)) from None

    def _session(self) -> api.Session:
        """The running recording, however it was started. With none, whatever was recorded or opened last."""
        job, (opened_at, opened) = latest_job(), self._opened or (0.0, None)
        if self._recording and job is self._job:
            return self._recording
        if job and (job.is_running or job.started_at > opened_at):
            return api.session_of(job)
        if opened is None:
            raise UsageError("there is no recording yet; start one with %gpuviz")
        return opened

    def _named(self, name: str) -> api.Session:
        """The name is a variable that holds a session, or a path."""
        return found if isinstance(found := self.shell.user_ns.get(name), api.Session) else api.open(name)

    def _show(self, session: api.Session) -> Any:
        if widget := api.display_session(session):
            self._widgets.append(widget)
        return widget

    def _watch(self, cpu: bool | None) -> None:
        """Start recording, and show the live view. If a recording is running, only move its view to this cell."""
        if self._recording and self._recording.report()["processes"][0]["finished"]:
            self._recording.stop()
            self._recording = None
        if self._recording is None:
            self._recording, self._job = api.record(cpu=cpu), latest_job()
        elif cpu and self._job:
            self._job.add_cpu()
        if self._live_widget:
            self._widgets.remove(self._live_widget)
            self._live_widget.give_way()
        self._live_widget = self._show(self._recording)

    def _profile(self, cell: str, cpu: bool | None) -> None:
        session, error = api.record(cpu=cpu), None
        job = latest_job()
        try:
            self._show(session)
            result = self.shell.run_cell("# %%gpuviz\n" + cell)  # The comment keeps line numbers right.
            error = result.error_before_exec or result.error_in_exec
        finally:
            if job and error:
                job.error = error
            session.stop()
        if error:
            raise _AlreadyShown(error)

    def _parsed(self, cell: str) -> ast.Module:
        try:
            return ast.parse(self.shell.transform_cell(cell))
        except SyntaxError as error:
            raise UsageError(f"the cell is not valid Python: {error}") from None

    def _file_of(self, cell: str) -> str:
        """A file name for the running cell's code, by which its lines get that cell's number."""
        return self.shell.compile.cache(cell, len(self.shell.history_manager.input_hist_raw) - 1)

    def _measure(self, cell: str, options: list[str]) -> None:
        """The cell runs among the notebook's own variables, which then get their earlier values back."""
        given, namespace = _options(options, "--steps", "--capacity"), self.shell.user_ns
        cell, earlier = "# %%gpuviz measure\n" + cell, dict(namespace)  # The comment keeps line numbers right.
        code = compile(self._parsed(cell), self._file_of(cell), "exec")

        def restore() -> None:
            for name in namespace.keys() - earlier.keys():
                del namespace[name]
            namespace.update(earlier)

        step = functools.partial(exec, code, namespace)
        place = measure_step(step, given.get("--steps", STEPS), given.get("--capacity"), undo=restore)
        self._opened = time.monotonic(), (session := api.open(place))
        with api.run_of(session).reading() as run:
            has_oom = any(finding["kind"] == "oom" for finding in session.report()["findings"])
            lines = measurement.lines(run, has_oom=has_oom)
        if self._show(session):  # In a terminal, the report has these lines.
            print(*map(printable, lines), sep="\n")

    def _fit(self, cell: str, name: str, options: list[str]) -> None:
        """The cell runs as a function's body, so that a failed run's tensors do not stay in global variables."""
        cell = "# %%gpuviz fit\n" + cell  # The comment keeps line numbers right.
        given, body = _options(options, "--capacity", "--most"), self._parsed(cell).body
        definition: Any = ast.parse(f"def step({name}): pass")
        definition.body[0].body += body
        found: dict[str, Any] = {}
        exec(compile(definition, self._file_of(cell), "exec"), self.shell.user_ns, found)
        result = api.fit(found["step"], capacity=given.get("--capacity"), most=given.get("--most"))
        self.shell.user_ns[name] = result["batch"]
        print(largest_batch.render(result))

    def _diff(self, *names: str) -> None:
        from .views.panels.diff import html

        changes = api.diff(*map(self._named, names))
        display({"text/html": html(changes), "text/plain": render(changes)}, raw=True)

    def _who(self) -> None:
        found = api.survey_now()
        text = "\n".join(variables.lines(found.variables, found.gave_up))
        display({"text/html": oom_card.variables_html(found.variables, found.gave_up), "text/plain": text}, raw=True)

    def _allocated(self, torch: Any) -> int | None:
        if (watched := controller.allocated()) is not None:
            return watched
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        return sum(map(torch.cuda.memory_allocated, gpus)) if gpus else None

    def _release(self) -> None:
        torch = imported_torch()
        before = self._allocated(torch) if torch else None
        names = release(torch, self.shell) if torch else []
        freed = 0 if before is None else max(before - (self._allocated(torch) or 0), 0)
        if not names and freed:
            return print(f"Collected garbage, such as an earlier error's traceback: {format_size(freed)} was freed.")
        if not names:
            return print("Nothing to release: no tensor is held by the output cache or by a stored traceback.")
        dropped = f"Dropped {listed(names if len(names) < 9 else [*names[:6], f'{len(names) - 6} more'])}"
        if before is None:
            return print(f"{dropped}.")
        if freed:
            return print(f"{dropped}: {format_size(freed)} was freed.")
        return print(f"{dropped}, but no memory was freed: your own variables still refer to those tensors.")

    def _name_the_rest(self) -> None:
        if not process_changes.is_off("holder_search") and (rest := variables.still_held(api.survey_now().variables)):
            print(printable(rest))

    def _is_lost(self, job: OwnJob) -> bool:
        """Whether `gpuviz.record` started it, and the user can no longer reach its session."""
        session = job.handle and job.handle()
        return job.handle is not None and (session is None or not is_within_reach(self.shell, session))

    def _stop(self) -> None:
        """A session that the user's own variables hold is theirs to stop."""
        own = [self._job] if self._recording and self._job else []
        lost = [job for job in running_jobs() if job not in own and self._is_lost(job)]
        if not own and not lost and running_jobs():
            raise UsageError("that recording was not started with %gpuviz; end it with its session's stop()")
        if not own and not lost:
            raise UsageError("nothing is being recorded; start with %gpuviz")
        for job in (*own, *lost):
            session = job.handle and job.handle()
            (session if isinstance(session, api.Session) else job).stop()
            job.recording.keep()
            print(f"Recorded to {printable(job.recording.url or job.recording.path)}")
        self._recording = None

    def close(self) -> None:
        for event, callback in self._callbacks.items():
            self.shell.events.unregister(event, callback)
        if self._recording:
            self._recording.stop()
        if self._widgets:
            from .views.sync.scheduler import scheduler

            for widget in self._widgets:
                widget.close()
            scheduler.settle()


class _AlreadyShown(Exception):
    """Fails the cell, so that Run All stops, without printing its traceback a second time."""

    def _render_traceback_(self) -> list[str]:
        return ["gpuviz: the view above shows the cell up to this error."]


def load(shell: Any) -> None:
    shell.register_magics(GpuvizMagics(shell))


def unload(shell: Any) -> None:
    with contextlib.suppress(KeyError):
        shell.magics_manager.registry.pop(GpuvizMagics.__name__).close()
        for magics in shell.magics_manager.magics.values():
            del magics["gpuviz"]
