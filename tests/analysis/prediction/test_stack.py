"""What gpuviz says that a library refuses, or that a line does, is checked against the library itself."""

import pytest
from recorded_facts import notes_of
from truth import MIB, empty

import gpuviz
from gpuviz.analysis.prediction.advice import stack
from gpuviz.analysis.prediction.allocator import settings
from gpuviz.session.run import Run
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.model_rows import ModuleFacts, OptimizerRow
from gpuviz.session.tables.notes import Notes


def notes_with(*rows, **facts):
    (notes := Notes()).apply([*rows, *info_rows(**facts)])
    return notes


def fit_each_way():
    """For each job: what gpuviz says is refused, and what Lightning then refuses."""
    import lightning
    import torch

    from gpuviz.integrations.lightning import GpuvizCallback

    class Model(lightning.LightningModule):
        def __init__(self, is_automatic, fused):
            super().__init__()
            self.layer, self.automatic_optimization, self.fused = torch.nn.Linear(4, 4), is_automatic, fused

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=self.fused)

    def fit(is_automatic=True, fused=False, **options):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet, **options)
        trainer.fit(Model(is_automatic, fused), torch.utils.data.DataLoader(torch.ones(2, 4)))

    def fails(**options):
        try:
            fit(**options)
        except (RuntimeError, lightning.fabric.utilities.exceptions.MisconfigurationException):
            return True
        return False

    found, mixed, clips = [], {"precision": "bf16-mixed"}, {"gradient_clip_val": 1.0}
    for options in (mixed | clips, mixed, clips, {"is_automatic": False}):
        with gpuviz.record() as without_callback:
            fit(**options)
        fit(**options, callbacks=[callback := GpuvizCallback()])
        every = [notes_of(without_callback), notes_of(callback.session)]
        said = [[bool(stack.refuses_fused(notes)), bool(stack.refuses_accumulation(notes))] for notes in every]
        found.append([*said, [fails(**options, fused=True), fails(**options, accumulate_grad_batches=2)]])
    return found


@pytest.mark.slow
def test_lightning_refuses_what_gpuviz_says_that_it_does(cpu):
    expected = [[True, False], [False, False], [False, False], [False, True]]
    assert cpu.call(fit_each_way) == [[each] * 3 for each in expected]


def follow_each_line():
    import torch
    import transformers

    small = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    configs = [
        transformers.LlamaConfig(**small),
        transformers.Data2VecVisionConfig(**small),
        transformers.CanineConfig(**small),
    ]
    models = [transformers.AutoModel.from_config(config, attn_implementation="eager") for config in configs]
    models.append(transformers.AutoModel.from_config(transformers.AlbertConfig(**small), attn_implementation="sdpa"))
    with gpuviz.record() as session:
        models[0](torch.zeros(1, 4, dtype=torch.long))
    notes, found = notes_of(session), []
    for model in models:
        (row,) = (row for row in notes.module_facts.values() if row.kind == type(model).__name__)
        if call := stack.checkpoint_call(notes, row):
            exec(call)
        line = stack.sdpa_line(row)
        if row.supports_sdpa:
            model.set_attn_implementation("sdpa")
        found.append([line, model.config._attn_implementation, bool(call), model.is_gradient_checkpointing])
    return found


@pytest.mark.slow
def test_a_model_is_given_only_the_methods_that_work_on_it(cpu):
    assert cpu.call(follow_each_line) == [
        ['model.set_attn_implementation("sdpa")', "sdpa", True, True],
        ['attn_implementation="sdpa"  # in from_pretrained', "eager", True, True],
        [None, "eager", True, True],
        [None, "sdpa", False, False],
    ]


def test_an_older_transformers_is_told_not_to_be_reentrant():
    model = ModuleFacts(1, 0, 0, "Model", None, True, [], False, "gradient_checkpointing_enable")
    old, new = (stack.checkpoint_call(notes_with(versions={"transformers": v}), model) for v in ("4.57.1", "5.22.0"))
    assert old == 'model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})'
    assert new == "model.gradient_checkpointing_enable()"


@pytest.mark.parametrize(
    ("facts", "is_refused", "has_caveat"),
    [
        ({"versions": {"hip": None}, "wsl": False}, False, False),
        ({"versions": {"hip": "6.4.43482-0f2d60242"}}, True, False),
        ({"versions": {"hip": "7.0.51831"}}, False, False),
        ({"vllm": "loaded"}, False, True),
        ({"vllm": "sleeps"}, True, True),
        ({"wsl": True}, False, True),
    ],
)
def test_where_expandable_segments_work(facts, is_refused, has_caveat):
    notes = notes_with(**facts)
    assert bool(stack.refuses_expandable_segments(notes)) == is_refused
    assert bool(stack.expandable_segments_caveat(notes)) == has_caveat


def test_an_8_bit_optimizer_is_known_by_its_option():
    rows = (OptimizerRow("AdamW", "bitsandbytes", {"optim_bits": bits}) for bits in (8, 32))
    assert [bool(stack.refuses_8_bit(notes_with(row))) for row in rows] == [True, False]


def lines_of(session, *texts):
    return [settings.lines_to_paste(Run.open(session.path).traces[0], settings.parse(text)) for text in texts]


def paste_into_a_cell():
    import os

    import torch
    from IPython.core.interactiveshell import InteractiveShell

    def grow():
        """It fragments the cache, unless segments expand."""
        for size in range(100, 200, 20):
            empty(size * MIB)
        return torch.cuda.memory_reserved() // MIB

    shell = InteractiveShell.instance(user_ns={"grow": grow})
    with gpuviz.record() as session:
        before = shell.run_cell("grow()", store_history=True).result
    now, later = lines_of(session, "expandable_segments:True", "large_segment_size_mb:40")
    for lines in (now, later):
        shell.run_cell("\n".join(lines), store_history=True).raise_error()
    return before, grow(), later[0], os.environ["PYTORCH_CUDA_ALLOC_CONF"]


def test_in_a_notebook_a_setting_applies_at_once_or_says_to_restart(cuda):
    before, after, comment, variable = cuda.call(paste_into_a_cell)
    assert (before, after, variable) == (700, 180, "large_segment_size_mb:40")
    assert comment.startswith("# Restart the kernel")


def line_for_a_shell():
    import torch

    torch.cuda.init()
    with gpuviz.record() as session:
        empty(MIB)
    return lines_of(session, "expandable_segments:True")[0]


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF"])
def test_the_variable_is_the_one_that_vllm_checks_unless_the_job_used_the_other(fake_gpus, variable):
    import torch

    lines = fake_gpus.call(line_for_a_shell, **{variable: "max_split_size_mb:64"} if variable else {})
    expected = variable if variable and torch.__version__ >= "2.11" else "PYTORCH_CUDA_ALLOC_CONF"
    assert lines == [f"export {expected}=expandable_segments:True"]
