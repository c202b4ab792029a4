"""A trainer's whole run, given to `gpuviz.measure`, is stopped after a few steps and leaves nothing behind."""

from pathlib import Path

import pytest

import gpuviz

pytestmark = pytest.mark.slow


def check(model, train):
    import torch

    before = {name: each.clone() for name, each in model.state_dict().items()}
    files = set(Path().rglob("*"))
    session = gpuviz.measure(train, capacity="1GiB")
    assert len(session.steps()) == 3 and not session.report()["findings"]
    assert {each for each in set(Path().rglob("*")) - files if "recordings" not in each.parts} == set()
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def with_transformers():
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=1))
    data = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * 80
    options = {"save_steps": 1, "num_train_epochs": 1, "gradient_accumulation_steps": 2, "report_to": []}
    trainer = transformers.Trainer(model, transformers.TrainingArguments("out", **options), train_dataset=data)
    check(model, trainer.train)
    assert not trainer.optimizer.state and trainer.train().global_step == 5


def with_lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, loader = Model(), torch.utils.data.DataLoader(torch.ones(50, 8))
    check(model, lambda: lightning.Trainer(max_epochs=2).fit(model, loader))


@pytest.mark.parametrize(("package", "job"), [("transformers", with_transformers), ("lightning", with_lightning)])
def test_a_trainer_is_stopped_after_three_optimizer_steps(cpu, package, job):
    pytest.importorskip(package)
    cpu.call(job)
