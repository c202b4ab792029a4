"""What a verdict rests on, and that What if and the finding give one answer about the step that the job now runs."""

import pytest
from test_after_other_work import run_cells, set_up
from truth import MIB

import gpuviz


def train_on(lengths, batch=16, limit=None, last_batch=0):
    import contextlib

    import torch

    if limit:
        torch.cuda.set_per_process_memory_fraction(limit * MIB / torch.cuda.mem_get_info()[1])
    with contextlib.suppress(torch.OutOfMemoryError), gpuviz.record("job.gpuviz", overwrite=True):
        model, optimizer = set_up(256)
        loader = torch.utils.data.DataLoader(range(batch * len(lengths) + last_batch), batch)
        for rows, length in zip(loader, [*lengths, lengths[-1]], strict=False):
            tokens = torch.zeros(len(rows), length, dtype=torch.long, device="cuda")
            torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()


def session_of(python, *arguments):
    python.call(train_on, *arguments)
    return gpuviz.open(python.folder / "job.gpuviz")


@pytest.mark.parametrize(
    ("lengths", "basis", "says"),
    [([400], "estimate", "gpuviz measure"), ([100, 130, 90, 400], "earlier_step", "Inputs vary in size.")],
)
def test_what_if_gives_each_fix_the_findings_own_figure(fake_gpus, lengths, basis, says):
    session = session_of(fake_gpus, lengths, 16, 900)
    (oom,) = (each for each in session.report()["findings"] if each["kind"] == "oom")
    notes = " ".join(oom["notes"])
    assert (oom["cause"], oom["basis"]) == ("capacity", basis) and says in notes
    assert "The batch is 16, from its DataLoader." in notes and oom["fixes"]
    for fix in (each for each in oom["fixes"] if "loss" not in each["change"]):  # What if has no such argument.
        asked = session.what_if(fix["conf"], **{key: fix[key] for key in ("batch", "checkpoint", "optimizer")})
        assert (asked["peak_allocated"], asked["verdict"]) == (fix["peak_allocated"], "should fit")


def test_a_fix_leaves_room_for_a_longer_input_than_the_one_that_failed(fake_gpus):
    lengths = [100, 160, 90, 300, 120, 520]
    fix = session_of(fake_gpus, lengths, 16, 900).report()["findings"][0]["fixes"][0]
    fake_gpus.call(train_on, lengths, fix["batch"], 900, settings=fix["conf"])
    assert not gpuviz.open(fake_gpus.folder / "job.gpuviz").report()["devices"][0]["ooms"]


def test_an_epochs_short_last_batch_is_not_taken_for_inputs_that_vary(fake_gpus):
    answer = session_of(fake_gpus, [100] * 3, 16, None, 5).what_if(batch=32)
    assert answer["verdict"] == "fits" and not any("vary" in note for note in answer["notes"])


def half_the_batch_after(cells):
    from IPython.core.interactiveshell import InteractiveShell

    run_cells(["job = set_up()", *cells])
    answer = InteractiveShell.instance().user_ns["session"].what_if(batch_scale=0.5)
    return answer["change"], answer["peak_allocated"]


def test_after_an_oom_is_fixed_what_if_scales_the_step_that_now_runs(fake_gpus):
    change, peak = fake_gpus.call(half_the_batch_after, ["train(*job, 96)", "%gpuviz release", "train(*job, 16)"])
    assert change == "a batch of 8"
    assert peak == pytest.approx(fake_gpus.call(half_the_batch_after, ["train(*job, 16)"])[1], rel=0.01)


def measure_training_and_evaluation():
    import torch

    model, optimizer = set_up(128)

    def step():
        for batch, trains in ((32, True), (128, False)):
            (rows,) = torch.utils.data.DataLoader(torch.zeros(batch, 96, dtype=torch.long), batch)
            with torch.set_grad_enabled(trains):
                loss = model.train(trains)(rows.cuda()).log_softmax(-1).sum()
            if trains:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    return gpuviz.measure(step, capacity="300MiB").report()["findings"][0]


def test_a_measured_job_whose_training_and_evaluation_are_both_too_large_gets_a_line_for_each(fake_gpus):
    oom = fake_gpus.call(measure_training_and_evaluation)
    fix = oom["fixes"][0]
    sizes = {int(line.split()[2]) for line in fix["lines"] if line.startswith("batch_size")}
    assert (oom["basis"], fix["verdict"]) == ("measured", "fits")
    assert sizes == {round(batch * fix["batch_scale"]) for batch in (32, 128)}
