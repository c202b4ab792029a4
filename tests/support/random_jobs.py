"""Simulates seeded random jobs with known guilty ranks: each has groups, noise, slow ranks, checkpoints and a fault."""

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from generated import MS, START, Rank

from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.group_rows import DestroyedRow

S = 1000 * MS
FAULTS = (None, None, "stuck", "killed", "raised", "extra call", "skipped call", "wrong size")


class Call(NamedTuple):
    before: int  # How long the rank computes first.
    group: str
    operation: str
    size: int
    line: int
    peer: int = -1  # For a send or a receive, which are in the group of all ranks.


@dataclass
class Job:
    groups: dict[str, list[int]]
    programs: list[list[Call]]
    guilty: dict[str, set[int]] = field(default_factory=dict)  # By the kind of finding.
    fault: str | None = None
    cost: int = 0  # What the slow ranks add to the job's length.


def _layout(choose):
    """The groups, and the calls that each rank makes in a step."""
    width, copies, stages = choose.choice([1, 1, 2, 4]), choose.choice([2, 3, 4, 6]), choose.choice([1, 1, 1, 2])
    copies = 2 if width * copies * stages > 16 else copies
    stage = width * copies
    groups, steps = {"all": list(range(stage * stages))}, []
    layers, logs = choose.randint(1, 2), choose.random() < 0.5
    for rank in groups["all"]:
        row, column = f"tensor {rank // width}", f"data {rank // stage} {rank % width}"
        step = [("all", "recv", 64, 10, rank - stage)] * (rank >= stage)
        if width > 1:
            groups.setdefault(row, []).append(rank)
            step += [(row, "all_reduce", 4096, 11 + layer) for layer in range(layers)]
        step += [("all", "send", 64, 15, rank + stage)] * (stages > 1 and rank < stage)
        groups.setdefault(column, []).append(rank)
        # Rank 0 logs from a line of its own, which is no fault.
        steps.append([*step, (column, "all_reduce", 1 << 20, 20), ("all", "all_reduce", 4, 30 + (logs and not rank))])
    return groups, steps, width, stage


def plan(seed):
    choose = random.Random(seed)
    groups, steps, width, stage = _layout(choose)
    ranks, count, jitter = groups["all"], choose.randint(16, 24), choose.choice([1, 2, 5]) * MS
    # One copy of the model stays healthy. A slow rank that nobody ever waits for would do no harm.
    healthy = choose.randrange(stage // width)
    candidates = [rank for rank in ranks if rank % stage // width != healthy]
    candidates = [rank for rank in candidates if rank < stage]
    slow = choose.sample(candidates, min(choose.choice([0, 1, 1, 2, 3, 100]), len(candidates)))
    usual = choose.randint(60, 200) * MS
    delays = {rank: choose.choice([usual, choose.randint(60, 200) * MS]) for rank in slow}
    saver, saving = choose.choice([0, choose.choice(ranks)]), choose.choice([0, 0, 1500 * MS, 20 * S])
    saves = choose.sample(range(2, count - 6), 2)
    job = Job(groups, [], {"straggler": set(slow), "stall": {saver} if saving > 8 * S else set()})
    for rank in ranks:
        program, first = [], next(place for place, call in enumerate(steps[rank]) if call[1] != "recv")
        for step in range(count):
            for place, call in enumerate(steps[rank]):
                before = 20 * MS + choose.randrange(jitter) + choose.randint(10, 25) * MS * (choose.random() < 0.005)
                before += delays.get(rank, 0) * (place == first) + choose.randrange(2 * S) * (not program)
                before += saving * (rank == saver and step in saves and place == len(steps[rank]) - 1)
                program.append(Call(before, *call))
        job.programs.append(program)
    job.cost = max(delays.values(), default=0) * count + 2 * saving * (saver in slow and saving < 8 * S)
    job.fault = choose.choice(FAULTS)
    _plant(job, choose, len(steps[0]), count)
    return job


def _plant(job, choose, calls_in_a_step, steps):
    ranks = job.groups["all"]
    if job.fault in ("stuck", "killed", "raised"):
        rank = choose.choice(ranks)
        program = job.programs[rank]
        del program[-choose.randint(1, 2 * calls_in_a_step) :]
    elif job.fault:
        rank = choose.choice(ranks)
        program = job.programs[rank]
        places = range(len(program) * (steps - 5) // steps, len(program) * (steps - 3) // steps)
        place = choose.choice([place for place in places if program[place].peer < 0])
        call = program[place]
        if job.fault == "extra call":
            program.insert(place, call._replace(before=MS, line=99))
        elif job.fault == "skipped call":
            del program[place]
        else:
            program[place] = call._replace(size=call.size + 4)
    if job.fault:
        job.guilty["hang"] = {rank}


def _play(job):
    """Run every rank until it ends or blocks. Returns each one's calls, as [call, sequence, start, end]."""
    made, now = [[] for _ in job.programs], [0] * len(job.programs)
    counts, inside, ready = Counter(), {}, list(range(len(job.programs)))
    while ready:
        rank = ready.pop()
        if len(made[rank]) == len(job.programs[rank]):
            continue
        call = job.programs[rank][len(made[rank])]
        channel = call.group if call.peer < 0 else (min(rank, call.peer), max(rank, call.peer))
        counts[rank, channel] += 1
        made[rank].append(entry := [call, counts[rank, channel], now[rank] + call.before, 0])
        (present := inside.setdefault((channel, entry[1]), {}))[rank] = entry
        agreed = len({each[0].size for each in present.values()}) == 1
        if agreed and len(present) == len(job.groups.get(channel, channel)):
            end = max(each[2] for each in present.values()) + 2 * MS
            for member, each in present.items():
                each[3] = now[member] = end + member * 1000
                ready.append(member)
    return made, now


def write(folder, seed):
    job, choose = plan(seed), random.Random(-seed)
    made, now = _play(job)
    last = max(entry[2] for calls in made for entry in calls[-1:])
    per_host, skew = choose.choice([2, 4, 8]), choose.choice([0, 70 * MS, -3600 * S])
    for rank, calls in enumerate(made):
        own = {name: members for name, members in job.groups.items() if rank in members}
        ahead = skew * (rank // per_host)
        recording = Rank(folder, rank, own, ahead, host=f"node{rank // per_host}")
        planned, sequences, starts, ends = zip(*calls, strict=True)
        _, groups, operations, sizes, lines, peers = zip(*planned, strict=True)
        owners = [recording.line(line) for line in lines]
        recording.calls(groups, sequences, starts, ends, operations, bytes=sizes, owner=owners, peer=peers)
        fault = job.fault if rank in job.guilty.get("hang", ()) else None
        if fault == "raised":
            recording.writer.notes(info_rows(succeeded=False, error="ValueError: bad sample"))
            recording.writer.notes([DestroyedRow(name, START + ahead + now[rank] + MS) for name in own])
        if not job.fault or fault == "raised":
            recording.close(now[rank] + 2 * MS)
        else:
            recording.break_off(now[rank] + MS if fault == "killed" else last + 12 * S)
    return job
