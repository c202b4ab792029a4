"""Score every point mutation of a set of proteins with an ESM-2 masked language model (inference only)."""

import random

import flags

# isort: split
import torch
from transformers import EsmConfig, EsmForMaskedLM

AMINO_ACIDS = "LAGVSERTIDPKQNFYMHWC"
CLS, PAD, EOS = 0, 1, 2
VOCAB = {aa: i + 4 for i, aa in enumerate(AMINO_ACIDS)}


def read_proteome(n):
    rng = random.Random(7)
    return ["".join(rng.choices(AMINO_ACIDS, k=50 + int(rng.lognormvariate(5.6, 0.6)))) for _ in range(n)]


def tokenize(sequences, max_length):
    rows = [torch.tensor([CLS, *[VOCAB[aa] for aa in seq[: max_length - 2]], EOS]) for seq in sequences]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)


@torch.inference_mode()
def wild_type_marginals(model, tokens):
    tokens = tokens.cuda()
    log_probs = model(input_ids=tokens, attention_mask=(tokens != PAD).long()).logits.float().log_softmax(-1)
    return (log_probs[..., 4:24] - log_probs.gather(-1, tokens[..., None])).cpu()


def main():
    args = flags.parse(batch=16, length=1024, dtype="fp32", attn="eager")
    config = EsmConfig(  # esm2_t12_35M
        vocab_size=33,
        hidden_size=480,
        num_hidden_layers=12,
        num_attention_heads=20,
        intermediate_size=1920,
        max_position_embeddings=1026,
        position_embedding_type="rotary",
        pad_token_id=PAD,
        mask_token_id=32,
        token_dropout=False,
        emb_layer_norm_before=False,
        attn_implementation=args.attn,
    )
    model = EsmForMaskedLM(config).eval()
    if args.dtype == "bf16":
        model = model.to(torch.bfloat16)
    model = flags.prepared(model.cuda())

    proteins = sorted(read_proteome(flags.samples()), key=len)  # less padding
    scores = []
    for start in range(0, len(proteins), args.batch):
        chunk = proteins[start : start + args.batch]
        tokens = tokenize(chunk, args.length)
        for seq, table in zip(chunk, wild_type_marginals(model, tokens), strict=True):
            scores.append(table[1 : 1 + min(len(seq), args.length - 2)])
        print(f"{len(scores)}/{len(proteins)} proteins, padded to {tokens.shape[1]}")
    print(f"scored {sum(s.numel() for s in scores)} variants, mean LLR {torch.cat(scores).mean():.3f}")
    flags.finish()


if __name__ == "__main__":
    main()
