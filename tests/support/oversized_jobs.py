"""Jobs that need over 2 GiB of a GPU: `oversized_jobs.py NAME [LINE ...]`. Each line is pasted in as an option."""

import ast
import sys

import torch

PASTED = {name: ast.literal_eval(value) for name, value in (line.split("=", 1) for line in sys.argv[2:])}
TOKENS = torch.randint(8000, (256, 256))


def llama():
    import transformers

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8, "num_attention_heads": 8}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, use_cache=False, **sizes))


def hugging_face():
    import transformers

    from gpuviz.integrations.transformers import GpuvizCallback

    options = {"per_device_train_batch_size": 32} | PASTED
    arguments = transformers.TrainingArguments("out", max_steps=3, save_strategy="no", report_to=[], **options)
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(llama(), arguments, train_dataset=data, callbacks=[GpuvizCallback()]).train()


def lightning():
    import lightning

    from gpuviz.integrations.lightning import GpuvizCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.llama = llama()

        def training_step(self, batch):
            return self.llama(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    data = torch.utils.data.DataLoader(TOKENS, batch_size=PASTED.pop("batch_size", 32))
    options = {"default_root_dir": "out", "logger": False, "enable_checkpointing": False, "devices": 1} | PASTED
    lightning.Trainer(max_steps=3, callbacks=[GpuvizCallback()], **options).fit(Model(), data)


if __name__ == "__main__":
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
    globals()[sys.argv[1]]()
