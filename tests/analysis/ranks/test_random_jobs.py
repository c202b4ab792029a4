"""Random jobs whose guilty ranks are known."""

import pytest
import random_jobs

import gpuviz
from gpuviz.analysis.findings import between_ranks
from gpuviz.analysis.ranks import marks
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.core import NEVER
from gpuviz.views.panels.ranks.lane_choice import chosen_lanes


def check_the_lanes(run, job, seed):
    matched, found = matched_calls(run), between_ranks(run)
    hang = marks.hang_marks(matched, found)
    every = hang + marks.delay_marks(matched, found, set(matched.members), (0, NEVER), 100)
    assert {mark.rank for mark in every if mark.is_guilty} == set().union(*job.guilty.values()), (seed, job.fault)
    # A slow rank that is only held up in a hang is not red there, and the guilty rank's lane is among those drawn.
    drawn, _ = chosen_lanes(matched, found, hang, 0, None)
    red = {mark.rank for mark in hang if mark.is_guilty and (mark.rank, mark.group) in drawn}
    assert red == job.guilty.get("hang", set()), (seed, job.fault)
    assert all(" rank" in mark.text for mark in hang if not mark.is_guilty), (seed, job.fault)


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 2000), marks=pytest.mark.release)], ids=str)
def test_no_innocent_rank_is_named_and_no_guilty_one_missed(tmp_path, seeds):
    for seed in seeds:
        job = random_jobs.write(tmp_path / str(seed), seed)
        findings, named = (session := gpuviz.open(tmp_path / str(seed))).report()["findings"], {}
        for finding in findings:
            named.setdefault(finding["kind"].replace("mismatch", "hang"), set()).update(finding["ranks"])
        assert named == {kind: ranks for kind, ranks in job.guilty.items() if ranks}, (seed, job.fault)
        assert sum(finding.get("cost_ns", 0) for finding in findings) <= 1.15 * job.cost, seed
        check_the_lanes(gpuviz.api.run_of(session), job, seed)
