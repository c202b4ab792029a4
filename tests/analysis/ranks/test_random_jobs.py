"""Random jobs whose guilty ranks are known."""

import pytest
import random_jobs

import gpuviz


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 2000), marks=pytest.mark.release)], ids=str)
def test_no_innocent_rank_is_named_and_no_guilty_one_missed(tmp_path, seeds):
    for seed in seeds:
        job = random_jobs.write(tmp_path / str(seed), seed)
        findings, named = gpuviz.open(tmp_path / str(seed)).report()["findings"], {}
        for finding in findings:
            named.setdefault(finding["kind"].replace("mismatch", "hang"), set()).update(finding["ranks"])
        assert named == {kind: ranks for kind, ranks in job.guilty.items() if ranks}, (seed, job.fault)
        assert sum(finding.get("cost_ns", 0) for finding in findings) <= 1.15 * job.cost, seed
