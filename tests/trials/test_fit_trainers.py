"""`fit` on real trainers that save at every step, in a folder that holds an earlier run."""

import json

import pytest
from folders import contents

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HUGGING_FACE = """
import sys, torch, transformers
from transformers.trainer_utils import get_last_checkpoint
batch, steps = map(int, sys.argv[1:3])
sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes))
data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (4096, 64))]
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=batch, max_steps=steps, save_steps=1, save_total_limit=2, logging_steps=1,
    report_to=["tensorboard"], disable_tqdm=True,
)
last = get_last_checkpoint("out") if "resume" in sys.argv else None
trainer = transformers.Trainer(model, arguments, train_dataset=data)
trainer.train(resume_from_checkpoint=last)
trainer.save_model()
print("resumed from", last and last[-1])
"""
LIGHTNING = """
import sys, lightning, torch
batch, steps = map(int, sys.argv[1:3])
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 64))
    def on_train_start(self):
        print("resumed from", self.global_step)
    def training_step(self, x):
        return self.layers(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
saving = lightning.pytorch.callbacks.ModelCheckpoint(
    "out", every_n_train_steps=1, save_last=True, enable_version_counter=False
)
trainer = lightning.Trainer(
    max_steps=steps, callbacks=[saving], default_root_dir="out", devices=1, enable_progress_bar=False
)
data = torch.utils.data.DataLoader(torch.randn(64, 64).expand(4096, 64, 64), batch_size=batch)
trainer.fit(Model(), data, ckpt_path="last" if "resume" in sys.argv else None)
"""


@pytest.mark.parametrize("script", [HUGGING_FACE, LIGHTNING], ids=["transformers", "lightning"])
def test_an_earlier_run_keeps_its_files_and_is_the_one_that_resumes(computing, script):
    (computing.folder / "train.py").write_text(script)
    computing.run("train.py", 2, 2)
    before = contents(computing.folder / "out", with_identity=True)
    capacity = "64MiB" if computing.device == "cpu" else "256MiB"
    printed = computing.run("-m", "gpuviz", "fit", "--json", "--capacity", capacity, "--", "train.py", "{batch}", 1000)
    assert contents(computing.folder / "out", with_identity=True) == before
    assert (batch := json.loads(printed)["batch"]) > 16
    assert "resumed from 2" in computing.run("train.py", batch, 3, "resume")
