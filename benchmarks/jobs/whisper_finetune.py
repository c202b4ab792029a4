"""Fine-tune Whisper-tiny for speech recognition with the Hugging Face Trainer, reporting token accuracy."""

import tempfile

import flags

# isort: split
import torch
from transformers import Trainer, TrainingArguments, WhisperConfig, WhisperForConditionalGeneration

args = flags.parse(batch=16, length=64)


class Utterances(torch.utils.data.Dataset):
    def __init__(self, size, seed):
        self.size, self.seed = size, seed

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        g = torch.Generator().manual_seed(self.seed + i)
        n_tokens = int(torch.randint(8, 64, (1,), generator=g))
        return {
            "input_features": torch.rand(80, 3000, generator=g) * 2 - 1,  # 30 s of log-mel
            "labels": torch.randint(0, 50000, (n_tokens,), generator=g)[: args.length],
        }


def collate(items):
    labels = torch.nn.utils.rnn.pad_sequence([x["labels"] for x in items], batch_first=True, padding_value=-100)
    labels = torch.nn.functional.pad(labels, (0, -labels.shape[1] % 16), value=-100)
    return {"input_features": torch.stack([x["input_features"] for x in items]), "labels": labels}


def compute_metrics(pred):
    logits = pred.predictions[0] if isinstance(pred.predictions, tuple) else pred.predictions
    keep = pred.label_ids != -100
    correct = (logits.argmax(-1) == pred.label_ids) & keep
    return {"token_accuracy": float(correct.sum() / max(keep.sum(), 1))}


def main():
    config = WhisperConfig(
        vocab_size=51865,
        d_model=384,
        encoder_layers=4,
        decoder_layers=4,
        encoder_attention_heads=6,
        decoder_attention_heads=6,
        encoder_ffn_dim=1536,
        decoder_ffn_dim=1536,
        use_cache=False,
    )
    model = flags.prepared(WhisperForConditionalGeneration(config).cuda())

    with tempfile.TemporaryDirectory() as out:
        training_args = TrainingArguments(
            output_dir=out,
            per_device_train_batch_size=args.batch,
            per_device_eval_batch_size=args.batch,
            gradient_accumulation_steps=args.accum,
            eval_accumulation_steps=args.eval_accumulation or None,
            max_steps=args.steps,
            learning_rate=1e-5,
            warmup_steps=2,
            bf16=True,
            optim={"fused": "adamw_torch_fused", "adamw8bit": "adamw_bnb_8bit"}.get(args.optim, "adamw_torch"),
            eval_strategy="steps",
            eval_steps=args.steps,
            logging_steps=2,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_num_workers=0,
            remove_unused_columns=False,
            label_names=["labels"],
        )
        trainer = Trainer(
            model=model,
            args=training_args,
            train_dataset=Utterances(flags.samples(), seed=0),
            eval_dataset=Utterances(32, seed=100_000),
            data_collator=collate,
            compute_metrics=compute_metrics,
        )
        trainer.model_accepts_loss_kwargs = False  # Whisper returns a plain mean, so the Trainer must scale it
        trainer.train()
    flags.finish()


if __name__ == "__main__":
    main()
