"""Each kind of fix is pasted into a script as it is printed, and the script then runs within the same limit."""

import sys
import textwrap

import pytest
from test_after_other_work import run_cells

import gpuviz

pytestmark = pytest.mark.slow
START = """
import io, json, sys, torch, gpuviz
from torch import nn
torch.backends.cuda.enable_cudnn_sdp(False)
torch.cuda.set_per_process_memory_fraction(({limit} << 20) / torch.cuda.mem_get_info()[1])
batch_size, gradient_accumulation_steps = 8, 1
"""
MLP = """
with torch.device("cuda"):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(8)])
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
"""
STEP = """
for step in range(3):
    model(torch.empty(1000, 2048, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LLAMA = """
from transformers import AutoModelForCausalLM, LlamaConfig
config = LlamaConfig(hidden_size={width}, intermediate_size=4 * {width}, num_hidden_layers=4, num_attention_heads=8,
                     vocab_size={words}, use_cache=False)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, attn_implementation="{attention}")
{before}
# SET UP
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
for length in {lengths}:
    input_ids = labels = torch.zeros(1, length, dtype=torch.long, device="cuda")
    # Without a mask, transformers chooses whether to build one by values that the stand-in never computes.
    attention_mask = torch.zeros(1, 1, 1, length, device="cuda")
    loss = model(input_ids, attention_mask, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LOSS_LINE = "    loss = model(input_ids, attention_mask, labels=labels).loss\n"


def llama(width=256, words=1000, attention="sdpa", before="", lengths=(2048,) * 3):
    return LLAMA.format(width=width, words=words, attention=attention, before=before, lengths=lengths)


def run_script(source, limit):
    import contextlib
    from pathlib import Path

    import torch

    Path("train.py").write_text(START.format(limit=limit) + source)
    main = sys.modules["__main__"]
    with contextlib.suppress(torch.OutOfMemoryError), gpuviz.record("job.gpuviz", overwrite=True) as session:
        exec(compile(Path("train.py").read_text(), str(Path("train.py").resolve()), "exec"), vars(main))
    return session.report()


def oom_of(python, source, limit):
    return next(each for each in python.call(run_script, source, limit)["findings"] if each["kind"] == "oom")


def check(python, fix, source, limit):
    (device,) = python.call(run_script, source, limit, settings=fix["conf"])["devices"]
    assert not device["ooms"] and fix["peak_allocated"] == pytest.approx(device["peak_allocated"], rel=0.1)


def code_of(fix, indent=0):
    return textwrap.indent("".join(f"{line}\n" for line in fix["lines"] if not line.startswith("export")), " " * indent)


@pytest.mark.parametrize(
    ("held", "names"),
    [
        ("loaded = {k: v.clone() for k, v in model.state_dict().items()}\nmodel.load_state_dict(loaded)\n", ["loaded"]),
        (STEP + "old, old_optimizer = model, optimizer\n" + MLP, ["old", "old_optimizer"]),
    ],
)
def test_what_the_step_does_not_use_is_deleted_first_and_is_no_part_of_its_need(fake_gpus, held, names):
    alone = fake_gpus.call(run_script, MLP + STEP, 4000)["devices"][0]["peak_allocated"]
    oom = oom_of(fake_gpus, MLP + held + STEP, limit := (alone >> 20) + 100)
    fix = oom["fixes"][0]
    assert fix["kind"] == "free" and sorted(line.split()[1] for line in code_of(fix).splitlines()) == names
    assert oom["needs"] == pytest.approx(alone, rel=0.05) and oom["unused"] >= 128 << 20
    check(fake_gpus, fix, MLP + held + code_of(fix) + STEP, limit)


@pytest.mark.parametrize("use", ["print(len(loaded))", "def later(): return loaded", "globals()"])
def test_a_variable_that_may_be_read_again_is_not_called_unused(fake_gpus, use):
    oom = oom_of(fake_gpus, f"{MLP}loaded = torch.empty(50 << 20, device='cuda')\n{STEP}{use}\n", 700)
    assert oom["unused"] == 0 and not any(line.startswith("del ") for fix in oom["fixes"] for line in fix["lines"])


def test_the_last_steps_outputs_are_deleted_at_the_end_of_the_loop(fake_gpus):
    loop = """
model = nn.Linear(8, 4096).cuda()
def train():
    for step in range(3):
        with torch.no_grad():
            outputs = model(torch.empty(20_000, 8, device="cuda"))
        outputs.sum()
{}
train()
"""
    fix = oom_of(fake_gpus, loop.format(""), 500)["fixes"][0]
    assert fix["lines"] == ["del outputs  # as the last line of the loop at line 10, in train()"]
    check(fake_gpus, fix, loop.format(code_of(fix, 8)), 500)


@pytest.mark.parametrize(
    ("kind", "job", "limit"),
    [
        ("attention", llama(attention="eager"), 700),
        ("train_mode", llama(before="model.eval().gradient_checkpointing_enable()", lengths=(8192,) * 3), 620),
        ("lora", llama(width=1024, lengths=(256,) * 3), 650),
        ("loss", llama(words=30_000), 900),
    ],
    ids=["attention", "train_mode", "lora", "loss"],
)
def test_a_fix_from_what_the_peak_is_made_of(fake_gpus, kind, job, limit):
    fix = oom_of(fake_gpus, job, limit)["fixes"][0]
    assert fix["kind"] == kind
    fixed = job.replace(LOSS_LINE, code_of(fix, 4)) if kind == "loss" else job.replace("# SET UP", code_of(fix))
    check(fake_gpus, fix, fixed, limit)


def same_loss_both_ways(lines):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=99
    )
    model, ids = LlamaForCausalLM(config), torch.randint(99, (3, 21))
    names = {"torch": torch, "model": model, "input_ids": ids, "attention_mask": None}
    names["labels"] = labels = ids.masked_fill(ids < 20, -100)
    exec("\n".join(lines), names)
    return names["loss"].item(), model(ids, labels=labels).loss.item()


def test_the_loss_in_chunks_is_the_models_own(fake_gpus, cpu):
    chunked, own = cpu.call(same_loss_both_ways, oom_of(fake_gpus, llama(words=30_000), 900)["fixes"][0]["lines"])
    assert chunked == pytest.approx(own, rel=1e-5)


def test_a_model_with_no_method_of_its_own_gets_checkpointing_lines_that_run(fake_gpus):
    layers = "(nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(8))"
    job = f"model = nn.Sequential(*{layers}).cuda()\n# SET UP\noptimizer = torch.optim.SGD(model.parameters())\n"
    job += STEP.replace("1000, 2048", "1, 10_000, 256")
    fix = oom_of(fake_gpus, job, 500)["fixes"][0]
    assert (fix["kind"], fix["change"]) == ("checkpoint", "checkpointing each of the model's layers")
    check(fake_gpus, fix, job.replace("# SET UP", code_of(fix)), 500)


def test_weights_that_do_not_load_are_given_their_true_size_and_bfloat16(fake_gpus):
    job = "model = nn.Sequential(*(nn.Linear(2048, 4096, bias=False) for _ in range(8)))\n# SET UP\nmodel.cuda()\n"
    oom = oom_of(fake_gpus, job, 170)
    (fix,) = oom["fixes"]
    assert (oom["needs"], fix["kind"], fix["verdict"]) == (256 << 20, "precision", "unknown")
    check(fake_gpus, fix, job.replace("# SET UP", code_of(fix)), 170)


def test_a_model_too_large_for_one_gpu_is_told_the_fewest_that_hold_it(fake_gpus):
    fix = oom_of(fake_gpus, MLP + STEP.replace("1000, 2048", "1, 2048"), 330)["fixes"][0]
    session = gpuviz.open(fake_gpus.folder / "job.gpuviz")
    fewer, enough = (session.what_if("expandable_segments:True", gpus=fix["gpus"] + n)["oom"] for n in (-1, 0))
    assert (fix["kind"], fewer, enough) == ("shard", True, False)


def test_one_very_long_input_is_cut_to_the_longest_that_ran(fake_gpus):
    job = """
from models import Language
model = Language(128).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for length in (300, 400, 350, 200, 250, 380, 120, 330, {}):
    model(torch.zeros(1, length, dtype=torch.long, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    fix = oom_of(fake_gpus, job.format(16_000), 400)["fixes"][0]
    assert fix["kind"] == "length" and "max_length=400" in fix["lines"][0]
    check(fake_gpus, fix, job.format(400), 400)


@pytest.mark.parametrize(("loss", "warns"), [("(z @ z.T).sum()", True), ("z.sum()", False)])
def test_accumulating_is_said_to_differ_where_the_loss_compares_samples(fake_gpus, loss, warns):
    job = f"""
model = nn.Linear(512, 512).cuda()
optimizer, kept = torch.optim.SGD(model.parameters()), []
for rows in torch.utils.data.DataLoader(range(4 * 14), 14):
    z = model(torch.empty(len(rows), 1500, 512, device="cuda")).mean(1)
    {loss}.backward()
    optimizer.step()
    kept.append(None if kept else torch.empty(60 << 20, dtype=torch.uint8, device="cuda"))
"""
    fixes = oom_of(fake_gpus, job, 190)["fixes"]
    assert fixes[0]["accumulate"] == 2 and ("accumulation may change it" in fixes[0]["sentence"]) is warns


def test_the_largest_batch_that_fits_is_offered_and_not_only_a_divisor(fake_gpus):
    job = """
model, kept = nn.Linear(512, 512).cuda(), []
for rows in torch.utils.data.DataLoader(range(200), {}):
    with torch.no_grad():
        model(torch.empty(len(rows), 2048, 512, device="cuda"))
    kept.append(None if kept else torch.empty(200 << 20, dtype=torch.uint8, device="cuda"))
"""
    fix = oom_of(fake_gpus, job.format(64), 680)["fixes"][0]
    assert 44 <= fix["batch"] < 56
    check(fake_gpus, fix, job.format(fix["batch"]), 680)


def test_a_frozen_model_that_has_not_run_could_move_to_the_cpu(fake_gpus):
    job = MLP + "teacher = nn.Linear(4096, 4096, device='cuda').requires_grad_(False)\n"
    job += STEP.replace("1000", "1000 + 20_000 * (step == 2)") + "teacher.eval()\n"
    notes = oom_of(fake_gpus, job, 900)["notes"]
    assert "A frozen Linear has not run recently. Moving it to the CPU frees 64 MiB." in notes


def test_in_a_notebook_a_variable_is_unused_unless_this_cell_or_a_function_reads_it(fake_gpus):
    large = "torch.empty(300 << 20, dtype=torch.uint8, device='cuda')"
    cells = [f"import torch; old, table, later = ({large} for _ in range(3))", "def look_up(): return table"]
    oom = fake_gpus.call(run_cells, [*cells, f"new = {large}\nlater.shape"])[-1]
    assert (oom["unused"], oom["fixes"][0]["lines"]) == (300 << 20, ["del old"])


def test_a_variable_that_only_a_magics_body_reads_is_not_called_unused(fake_gpus):
    large = "torch.empty(600 << 20, dtype=torch.uint8, device='cuda')"
    oom = fake_gpus.call(run_cells, [f"import torch; data = {large}", f"%%time\nnew = {large}\ndata.shape"])[-1]
    assert oom["unused"] == 0
