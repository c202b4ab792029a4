"""Small jobs for the real trainers: `trainer_jobs.py NAME [OPTION ...]`. With the option `callback`, they use ours."""

import json
import sys
from pathlib import Path

import torch

OPTIONS, kept = sys.argv[2:], []


def leak():
    if "leak" in OPTIONS:
        kept.append(torch.ones(1 << 16))


def hugging_face():
    import transformers

    class Leaks(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **others):
            leak()

    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (64, 16))]
    arguments = transformers.TrainingArguments(
        "out", max_steps=12, logging_steps=3, eval_strategy="steps", eval_steps=6, save_steps=6, use_cpu=True,
        report_to=[name for name in ("tensorboard", "wandb") if name in OPTIONS], disable_tqdm=True,
    )  # fmt: skip
    callbacks = [Leaks()]
    if "callback" in OPTIONS:
        from gpuviz.integrations.transformers import GpuvizCallback

        callbacks.append(GpuvizCallback())
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:16], callbacks=callbacks)
    trainer.train()
    if trainer.is_world_process_zero():
        Path("losses.json").write_text(json.dumps([log["loss"] for log in trainer.state.log_history if "loss" in log]))


def lightning():
    import lightning

    from gpuviz.integrations.lightning import GpuvizCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 16)

        def training_step(self, batch):
            leak()
            if "fail" in OPTIONS and self.global_step == 4:
                raise ValueError("bad sample")
            return self.layer(batch).square().mean()

        def validation_step(self, batch):
            self.layer(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    loggers = lightning.pytorch.loggers
    trainer = lightning.Trainer(
        max_epochs=2, log_every_n_steps=3, accelerator="cpu", callbacks=[GpuvizCallback()], enable_progress_bar=False,
        logger=[loggers.TensorBoardLogger("out", "", ""), loggers.WandbLogger(offline=True)],
    )  # fmt: skip
    data = torch.utils.data.DataLoader(torch.randn(48, 16), batch_size=8)
    trainer.fit(Model(), data, data)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
