"""Fine-tunes a BERT token classifier to find entities in clinical notes."""

import time
from collections import Counter

import torch
from transformers import BertConfig, BertForTokenClassification

TAGS = ["O", "B-DRUG", "I-DRUG", "B-DOSE", "I-DOSE", "B-SYMPTOM", "I-SYMPTOM"]


class Trainer:
    def __init__(self):
        with torch.device("cuda"):
            self.model = BertForTokenClassification(BertConfig(num_hidden_layers=6, num_labels=len(TAGS)))
            self.ids = torch.randint(1000, 30000, (4096, 96))
            self.tags = torch.randint(len(TAGS), (4096, 96))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-5, fused=True)
        self.confusion = Counter()

    def update_metrics(self, predictions, labels):
        for sentence, gold in zip(predictions, labels, strict=True):
            for p, g in zip(sentence, gold, strict=True):
                self.confusion[TAGS[g.item()], TAGS[p.item()]] += 1  # the fault

    def train_step(self):
        rows = torch.randint(len(self.ids), (32,), device="cuda")
        labels = self.tags[rows]
        with torch.autocast("cuda", dtype=torch.bfloat16):
            out = self.model(input_ids=self.ids[rows], labels=labels)
        out.loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.update_metrics(out.logits.argmax(-1), labels)

    def fit(self):
        start, steps = time.time(), 0
        while steps < 15 or time.time() - start < 4:
            self.train_step()
            steps += 1
        accuracy = sum(self.confusion[t, t] for t in TAGS) / self.confusion.total()
        print(f"{steps} steps, token accuracy {accuracy:.3f}")


if __name__ == "__main__":
    Trainer().fit()
