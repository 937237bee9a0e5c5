"""The command-line options, tiny models and data that the examples share. Nothing is downloaded."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import sklearn.datasets
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB_SIZE = 257  # One token per byte, and the end-of-text token.
SEQUENCE_LENGTH = 32
MANUAL_TEXT = "\n".join(sorted(set(topics.values())))  # Python's language reference


def build_parser(description, *, steps, lr, output_directory=None):
    """Return a parser with the options that all examples have."""
    parser = argparse.ArgumentParser(
        description=description.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--steps", type=int, default=steps, help="the number of optimizer steps")
    parser.add_argument("--lr", type=float, default=lr, help="the peak learning rate")
    if output_directory:
        parser.add_argument(
            "--output-directory", type=Path, default=output_directory, help="for the saved files"
        )
    return parser


def add_model_option(parser):
    parser.add_argument("--model", help="a Hugging Face name or a directory, or else a tiny Llama")


def build_tokenizer():
    """Return a tokenizer with one token per byte."""
    alphabet = sorted(ByteLevel.alphabet())
    vocab = {token: index for index, token in enumerate(["<|endoftext|>", *alphabet])}
    return transformers.GPT2Tokenizer(vocab=vocab, merges=[], pad_token="<|endoftext|>")


def get_transformer_sizes(width):
    """Return the config arguments of a two-layer transformer. The size of a head is fixed."""
    return dict(
        vocab_size=VOCAB_SIZE,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=width // 32,
        num_key_value_heads=width // 32,
        bos_token_id=0,
        eos_token_id=0,
    )


def save_tiny_llama(output_directory):
    """Save a random Llama and its tokenizer in place of a pretrained model, and return the path."""
    path = str(output_directory / "base-model")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**get_transformer_sizes(64), initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    build_tokenizer().save_pretrained(path)
    return path


def load_token_sequences(tokenizer):
    """Return Python's language reference as shuffled training and validation sequences."""
    tokens = torch.tensor(tokenizer(MANUAL_TEXT, verbose=False)["input_ids"])
    sequences = tokens.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return sequences[order[32:]].to(DEVICE), sequences[order[:32]].to(DEVICE)


def sample_batch(sequences, batch_size):
    return sequences[torch.randint(len(sequences), (batch_size,))]


@torch.no_grad()
def compute_validation_loss(model, sequences):
    model.eval()
    loss = model(sequences, labels=sequences).loss.item()
    model.train()
    return loss


def load_parity_dataset(*, preferences=False):
    """Return "train" and "test" splits of prompts that ask whether a number is even or odd.

    The columns are TRL's: `prompt` and `completion`, or with `preferences`, `prompt`, `chosen` (the
    answer) and `rejected` (a refusal).
    """
    from datasets import Dataset  # A slow import, which only the TRL examples need.

    numbers = range(100, 600)
    answers = [" odd" if number % 2 else " even" for number in numbers]
    refusals = [" no idea"] * len(numbers)
    columns = dict(chosen=answers, rejected=refusals) if preferences else dict(completion=answers)
    prompts = [f"Even or odd? {number}" for number in numbers]
    return Dataset.from_dict({"prompt": prompts, **columns}).train_test_split(32, seed=0)


def load_digits():
    """Return shuffled 1 x 8 x 8 images in [-1, 1], and their labels.

    These are the 1,797 UCI optical digits of E. Alpaydin and C. Kaynak.
    """
    digits = sklearn.datasets.load_digits()
    images = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order], torch.tensor(digits.target)[order]
