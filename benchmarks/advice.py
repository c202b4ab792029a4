"""Scores out-of-memory advice on a GPU by following it.

    python benchmarks/advice.py --out results JOB.py ...
    python benchmarks/advice.py --out measured --truths results --no-crash --measure JOB.py ...

Each job runs with no limit, for its true peak, and then under shares of that peak. The first fix of each OOM is applied
as a user would read its lines, and the whole job runs again under the same limit, without gpuviz. A fix that is missing
or cannot be applied is a failure. benchmarks/jobs/flags.py says how to write a job.

The jobs share the GPU, so it must hold --workers of them at once. Results are appended to OUT/results.jsonl as they
come, and with no job this prints the table of what is there.
"""

import argparse
import ast
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import gpuviz

Row = dict[str, Any]

GPUVIZ = [sys.executable, "-m", "gpuviz"]
MEASURE_SHARE = 0.55
MEASURE_TOLERANCE = 0.01
TAIL_CHARACTERS = 1500
ATTENTION_LINE = re.compile(r"attn_implementation=|need_weights=False|torch.nn.functional.scaled_dot_product")
SETUP_LINE = re.compile(r"model\.|model = peft|import (peft|functools)|from torch.utils|for layer in|layer\.forward")
LOSS_LINES = re.compile(r"# In place of.*\nloss = [^\n]*", re.DOTALL)
OPTIMIZER_LINE = re.compile(r"optim|fused|bitsandbytes|8bit|param_groups")


class CannotApply(Exception):
    """The fix asks for an edit that no flag of the job stands for."""


@dataclass
class Edit:
    """What a user changes on reading a fix."""

    flags: dict[str, int | str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    deletions: list[str] = field(default_factory=list)


def place_of(source: str, line: str) -> tuple[int, str]:
    """The line after which a `del` goes, as its comment says, and the statement with its indent."""
    statement, _, comment = line.partition("  # ")
    if not (found := re.search(r"at line (\d+)", comment)):
        raise CannotApply(f"It does not say where it goes: {line}")
    number, nodes = int(found[1]), [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    around = [node for node in nodes if node.lineno <= number <= node.end_lineno]
    loops = [node for node in around if isinstance(node, ast.For | ast.While)]
    after = loops[-1].body[-1] if "last line of the loop" in comment else loops[0] if loops else around[-1]
    return after.end_lineno, f"{' ' * after.col_offset}{statement}"


def with_deletions(job: Path, lines: list[str], copy: Path) -> Path:
    source = job.read_text().split("\n")
    for number, statement in sorted((place_of(job.read_text(), line) for line in lines), reverse=True):
        source.insert(number, statement)
    copy.write_text("\n".join([f"import sys; sys.path.insert(0, {str(job.resolve().parent)!r})", *source]))
    return copy


def read_fix(fix: Row, own: Row) -> Edit:
    """All comes from the lines, since those are what a user pastes. `own` holds the job's arguments."""
    edit, text = Edit(), "\n".join(fix["lines"])
    if loss := LOSS_LINES.search(text):
        edit.flags["loss"], text = loss[0], text.replace(loss[0], "")
    for line in text.splitlines():
        code = line.partition("#")[0].strip()
        if not code or code == "import bitsandbytes":
            continue
        if found := re.fullmatch(r"export (\w+)=(\S+)", code):
            edit.environment[found[1]] = found[2].strip("'\"")
        elif code.startswith("del "):
            edit.deletions.append(line)
        elif found := re.fullmatch(r"\w*batch_size *= *(\d+)", code):
            edit.flags["batch"] = int(found[1])
        elif found := re.search(r"batch_size // (\d+)", code):
            edit.flags["batch"] = own["batch"] // int(found[1])
        elif found := re.fullmatch(r"eval_accumulation_steps=(\d+)", code):
            edit.flags["eval_accumulation"] = int(found[1])
        elif found := re.fullmatch(r"\w*accumulat\w* *(\*?)= *(\d+)", code):
            edit.flags["accum"] = int(found[2]) * (own["accum"] if found[1] else 1)
        elif found := re.search(r"max_length=(\d+)", code):
            edit.flags["length"] = int(found[1])
        elif "no_grad" in code:
            edit.flags["nograd"] = 1
        elif "bfloat16" in code:
            edit.flags["dtype"] = "bf16"
        elif fix.get("optimizer") in ("fused", "adamw8bit") and OPTIMIZER_LINE.search(code):
            edit.flags["optim"] = fix["optimizer"]
        elif ATTENTION_LINE.match(code):
            edit.flags["attn"] = "sdpa"
        elif found := re.fullmatch(r"(\w+_checkpointing)=True", code):
            edit.flags["setup"] = f"{edit.flags.get('setup', '')}model.{found[1]}_enable()\n"
        elif SETUP_LINE.match(code):
            edit.flags["setup"] = f"{edit.flags.get('setup', '')}{line}\n"
        else:
            raise CannotApply(f"No flag stands for: {line}")
    if edit.flags.get("batch") == 0:
        raise CannotApply(f"A batch of {own['batch']} cannot be cut that far.")
    if edit == Edit():
        raise CannotApply("Its lines change nothing.")
    return edit


def oom_of(report: Row) -> Row | None:
    """The OOM that ended the job, before any that it survived, as when cuDNN tries a large workspace."""
    ooms = [finding for finding in report["findings"] if finding["kind"] == "oom"]
    return min(ooms, key=lambda finding: bool(finding.get("survived")), default=None)


def peak_of_first_steps(recording: str, count: int) -> int | None:
    """The peak until that many steps had ended, or None if the run had fewer."""
    session = gpuviz.open(recording)
    steps = session.steps().to_pylist()
    if len(steps) < count:
        return None
    # A step's own peak is used because its end is timed on the GPU, when the host may be well into the next step.
    start = steps[0]["started_at"]
    blocks = session.allocations(end=start).select(["size", "allocated_at", "free_requested_at"]).to_pylist()
    changes = [(block["allocated_at"] or 0, block["size"]) for block in blocks]
    changes += [(block["free_requested_at"], -block["size"]) for block in blocks if block["free_requested_at"]]
    before = np.cumsum([size for time, size in sorted(changes) if time <= start]).max(initial=0)
    return max(int(before), *(step["peak_allocated"] for step in steps[:count]))


class Benchmark:
    """Runs each job's chain of processes on a pool, and appends a row for each result."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.pool = ThreadPoolExecutor(options.workers)
        self.tasks: list[Future[None]] = []
        self.writing = threading.Lock()

    def run(self) -> None:
        known = {row["job"]: row for row in read_rows(self.options.truths) if row["part"] == "truth" and "args" in row}
        for job in self.options.jobs:
            self.submit(self.start, job, {"job": job.stem, "part": "truth"}, known.get(job.stem))
        for task in self.tasks:  # A task appends those that follow from it before it ends.
            task.result()

    def submit(self, work: Callable[..., None], job: Path, row: Row, *arguments: Any) -> None:
        """The work fills in the row, which is written even if it fails."""

        def task() -> None:
            try:
                work(job, row, *arguments)
            except Exception as error:
                tail = str(error) if isinstance(error, RuntimeError) else traceback.format_exc()
                row.update(outcome="error", tail=tail)
            with self.writing, (self.options.out / "results.jsonl").open("a") as results:
                print(json.dumps(row), file=results)
                print(f"{name_of(row)}: {row['outcome']}", flush=True)

        self.tasks.append(self.pool.submit(task))

    def start(self, job: Path, row: Row, known: Row | None) -> None:
        if known:
            row.update(known)
        else:
            recording = self.path(row, ".gpuviz")
            truth = self.run_job(job, self.path(row), Edit(), recording)
            if truth["outcome"] != "ran":
                raise RuntimeError(truth["tail"])
            row.update(truth, recording=str(recording))
        for part, shares, work in [
            ("crash", self.options.shares, self.crash),
            ("measure", [MEASURE_SHARE], self.measure),
        ]:
            for share in shares if getattr(self.options, part) else []:
                cap = int(share * row["peak_allocated"])
                self.submit(work, job, {"job": job.stem, "part": part, "share": share, "cap": cap, "fix": 0}, row)

    def crash(self, job: Path, row: Row, truth: Row) -> None:
        recording = self.path(row, ".gpuviz")
        capped = self.run_job(job, self.path(row), Edit({"cap": row["cap"]}), recording)
        if capped["outcome"] == "ran":
            row["outcome"] = "no oom"
        elif capped["outcome"] != "oom":
            raise RuntimeError(capped["tail"])
        else:
            row["true_peak"] = truth["peak_allocated"]
            self.follow(job, row, truth, self.report(row, ["report", "--json", str(recording)]))

    def measure(self, job: Path, row: Row, truth: Row) -> None:
        recording = self.path(row, ".gpuviz")
        recording.unlink(missing_ok=True)
        steps = "all" if job.stem in self.options.all_steps else self.options.measure_steps
        command = ["measure", "--json", "-o", str(recording), "--steps", str(steps)]
        report = self.report(row, [*command, "--", sys.executable, str(job), "--cap", str(row["cap"])])
        peak = None
        if steps != "all":
            # With several optimizers, a trial of N steps holds more than N.
            peak = peak_of_first_steps(truth["recording"], max(steps, len(gpuviz.open(recording).steps())))
        row.update(steps=steps, true_peak=peak or truth["peak_allocated"])
        self.follow(job, row, truth, report)

    def follow(self, job: Path, row: Row, truth: Row, report: Row) -> None:
        finding = oom_of(report) or {}
        row.update({key: finding.get(key) for key in ("basis", "needs", "message")})
        if not (fixes := finding.get("fixes")):
            row["outcome"] = "no fix" if finding else "no finding"
            return
        for index, fix in enumerate(fixes[1:] if self.options.every_fix else [], 1):
            self.submit(self.try_fix, job, row | {"fix": index}, truth, fix)
        self.try_fix(job, row, truth, fixes[0])

    def try_fix(self, job: Path, row: Row, truth: Row, fix: Row) -> None:
        own = truth["args"]
        row["advice"] = fix
        try:
            edit = read_fix(fix, own)
            flags = {name if name in own else self.options.alias.get(name, name): v for name, v in edit.flags.items()}
            if unknown := flags.keys() - own.keys():
                raise CannotApply(f"The job has no flag for {', '.join(sorted(unknown))}.")
            job = with_deletions(job, edit.deletions, self.path(row, "-fixed.py")) if edit.deletions else job
        except CannotApply as error:
            row.update(outcome="cannot apply", tail=str(error))
            return
        row.update(flags=flags, environment=edit.environment, batch=[own["batch"], flags.get("batch", own["batch"])])
        row.update(self.run_job(job, self.path(row, "-fixed"), Edit(flags | {"cap": row["cap"]}, edit.environment)))

    def run_job(self, job: Path, stem: Path, edit: Edit, recording: Path | None = None) -> Row:
        """The job's truth file, with an `outcome`. It runs under gpuviz only if a recording is asked for."""
        truth_file, log = Path(f"{stem}.json"), Path(f"{stem}.log")
        truth_file.unlink(missing_ok=True)
        runner = [*GPUVIZ, "run", "--quiet", "--overwrite", "-o", str(recording)] if recording else [sys.executable]
        flags = [f"--{name}={value}" for name, value in (edit.flags | {"truth": truth_file}).items()]
        in_time = self.execute([*runner, str(job), *flags], log, log, edit.environment)
        truth = json.loads(truth_file.read_text()) if truth_file.exists() else {}
        kept = {key: truth[key] for key in ("args", "ooms", "peak_allocated", "peak_reserved") if key in truth}
        if truth.get("finished"):
            return kept | {"outcome": "ran"}
        return kept | {"outcome": "oom" if truth.get("ooms") else "error" if in_time else "timeout", "tail": tail(log)}

    def report(self, row: Row, arguments: list[str]) -> Row:
        output, log = self.path(row, "-report.json"), self.path(row, "-report.log")
        self.execute([*GPUVIZ, *arguments], output, log, {})
        try:
            return json.loads(output.read_text())
        except ValueError:
            raise RuntimeError(f"{tail(output)}\n{tail(log)}") from None

    def execute(self, command: list[str], output: Path, log: Path, environment: dict[str, str]) -> bool:
        """Whether the command ended in time."""
        paths = filter(None, [str(Path(__file__).resolve().parent / "jobs"), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"} | environment
        output.write_text("")
        log.write_text("")
        with output.open("a") as out, log.open("a") as errors:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=errors, env=environment, process_group=0
            )
            try:
                process.wait(self.options.timeout)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                print(f"\nKilled after {self.options.timeout:g} s.", file=errors)
                return False
        return True

    def path(self, row: Row, ending: str = "") -> Path:
        return self.options.out / (name_of(row) + ending)


def name_of(row: Row) -> str:
    share = f"-{row['share'] * 100:.0f}" if "share" in row else ""
    later = f"-fix{row['fix'] + 1}" if row.get("fix") else ""
    return f"{row['job']}-{row['part']}{share}{later}"


def tail(log: Path) -> str:
    return log.read_text(errors="replace")[-TAIL_CHARACTERS:].strip()


def read_rows(path: Path | None) -> list[Row]:
    """The latest row of each case, from a results file or its folder."""
    if path is None:
        return []
    lines = (path / "results.jsonl" if path.is_dir() else path).read_text().splitlines()
    return list({name_of(row): row for row in map(json.loads, lines)}.values())


def error_of(value: int | None, truth: int | None) -> str:
    return f"{value / truth - 1:+.2%}" if value and truth else ""


def cells_of(row: Row) -> list[str]:
    fix = row.get("advice", {})
    predicted, real = fix.get("peak_allocated"), row.get("peak_allocated") if row["outcome"] == "ran" else None
    before, after = row.get("batch", (0, 0))
    return [
        name_of(row),
        row["outcome"],
        fix.get("verdict") or "",
        row.get("basis") or "",
        error_of(row.get("needs"), row.get("true_peak")),
        f"{before}>{after}" if before != after else "",
        *(f"{size / 2**20:.0f}" if size else "" for size in (row["cap"], predicted, real)),
        error_of(predicted, real),
        (fix.get("change") or "")[:60],
    ]


def score(rows: list[Row]) -> str:
    failures = Counter(row["outcome"] for row in rows if row["outcome"] != "ran")
    reasons = ", ".join(f"{count} {outcome}" for outcome, count in failures.most_common())
    return f"{len(rows) - failures.total()} of {len(rows)} ran" + (f" ({reasons})" if reasons else "")


def print_totals(title: str, rows: list[Row]) -> None:
    print(f"\n{title}: {score(rows)}")
    advised = [row for row in rows if "advice" in row]
    for verdict in sorted({row["advice"].get("verdict") for row in advised}, key=str):
        print(f"  {verdict or 'no verdict'}: {score([r for r in advised if r['advice'].get('verdict') == verdict])}")
    ran = [row for row in rows if row["outcome"] == "ran"]
    if cuts := [row["batch"][0] / row["batch"][1] for row in ran if "batch" in row["flags"]]:
        print(f"  The batch was divided by {np.median(cuts):.3g} at the median, and by {max(cuts):.3g} at most.")
    peaks = [(row["advice"].get("peak_allocated"), row["peak_allocated"]) for row in ran]
    if errors := [abs(predicted / real - 1) for predicted, real in peaks if predicted]:
        print(f"  The predicted peak was off by {np.median(errors):.1%} at the median, and {max(errors):.1%} at most.")


def print_summary(rows: list[Row]) -> None:
    rows = sorted(rows, key=name_of)
    for row in rows:
        if row["outcome"] in ("error", "timeout", "cannot apply"):
            print(f"\n{name_of(row)}: {row['outcome']}", *row["tail"][-400:].splitlines()[-3:], sep="\n  ")
    cases = [row for row in rows if row["part"] != "truth"]
    header = ["case", "outcome", "verdict", "basis", "needs", "batch", "cap MiB", "predicted", "real", "error", "fix"]
    table = [header, *map(cells_of, cases)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print()
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
    print(f"\nWith no limit: {score([row for row in rows if row['part'] == 'truth'])}")
    scored = [row for row in cases if row["outcome"] != "no oom"]
    for part in ("crash", "measure"):
        for title, later in (("First fixes", False), ("Later fixes", True)):
            if chosen := [row for row in scored if row["part"] == part and bool(row["fix"]) == later]:
                print_totals(f"{title} from {part}", chosen)
    if measured := [row for row in cases if row["part"] == "measure" and not row["fix"]]:
        errors = [abs(row["needs"] / row["true_peak"] - 1) for row in measured if row.get("needs")]
        close = sum(error <= MEASURE_TOLERANCE for error in errors)
        print(f"\nmeasure was within {MEASURE_TOLERANCE:.0%} of the true peak in {close} of {len(measured)}.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("jobs", nargs="*", type=Path)
    add("--out", type=Path, required=True, help="the folder for results, recordings and logs")
    add("--shares", type=lambda text: [*map(float, text.split(","))], default=[0.55, 0.88], metavar="SHARE,...")
    add("--crash", action=argparse.BooleanOptionalAction, default=True, help="score the advice from a crash")
    add("--measure", action="store_true", help="score `gpuviz measure`, and its advice")
    add("--measure-steps", type=int, default=3, metavar="N")
    add("--all-steps", type=lambda text: text.split(","), default=[], metavar="NAME,...", help="jobs to measure whole")
    add("--every-fix", action="store_true", help="follow the later fixes too")
    add("--truths", type=Path, help="an earlier --out, whose true peaks and recordings are used again")
    add("--alias", action="append", default=[], metavar="FLAG=OTHER", help="for jobs that give a flag another name")
    add("--workers", type=int, default=14)
    add("--timeout", type=float, default=180, help="seconds for each process")
    options = parser.parse_args()
    if len({job.stem for job in options.jobs}) < len(options.jobs):
        parser.error("Jobs need different file names.")
    options.alias = dict(pair.split("=", 1) for pair in options.alias)
    options.out = options.out.resolve()
    return options


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.jsonl").touch()
    Benchmark(options).run()
    print_summary(read_rows(options.out))


if __name__ == "__main__":
    main()
