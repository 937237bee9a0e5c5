"""A small byte-level transformer, and real text to train it on.

GCIDE is the GNU Collaborative International Dictionary of English (GPL), which Patrick Cassidy of
MICRA edited from Webster's dictionary of 1913 and Princeton's WordNet.
"""

import gzip
import hashlib
import random
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONTEXT_LENGTH = 32
GCIDE = Path("/usr/share/dictd/gcide.dict.dz")  # from Debian's dict-gcide
SAMPLE_BYTES = 4_000_000


def sample_paragraphs(*paths: Path) -> bytes:
    """Return up to `SAMPLE_BYTES` of the distinct paragraphs in `paths`, shuffled."""
    text = b"\n\n".join(
        gzip.decompress(path.read_bytes()) if path.suffix in (".dz", ".gz") else path.read_bytes()
        for path in paths
    )
    paragraphs = list(
        dict.fromkeys(b" ".join(paragraph.split()) for paragraph in text.split(b"\n\n"))
    )
    random.Random(0).shuffle(paragraphs)
    return b"\n".join(paragraphs)[:SAMPLE_BYTES]


class Block(nn.Module):
    """A pre-norm transformer block with causal attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // 32)
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        with torch.autocast("cpu", enabled=False):  # The backward pass is slow in bfloat16.
            heads = qkv.permute(2, 0, 3, 1, 4).to(x.dtype)
            attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.mlp_norm(x))))


class ByteTransformer(nn.Module):
    """A causal language model over bytes."""

    def __init__(self, width: int = 64, depth: int = 2, context: int = CONTEXT_LENGTH) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.position = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    def compute_loss(self, windows: Tensor) -> Tensor:
        """Return the mean next-byte loss over `windows`."""
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


class Corpus:
    """Byte windows from a file or CPython's reference. Every tenth page is for validation."""

    def __init__(self, path: Path | None = None, page_bytes: int = 1024) -> None:
        # The reference repeats whole sections, which would leak into the validation pages.
        paragraphs = dict.fromkeys(
            paragraph for topic in topics.values() for paragraph in topic.split("\n\n")
        )
        text = path.read_bytes() if path else "\n\n".join(paragraphs).encode()
        if len(text) < 10 * page_bytes:
            raise SystemExit(f"{path} has {len(text)} bytes, and {10 * page_bytes} are required")
        self.digest = hashlib.sha1(text).hexdigest()
        pages = (
            torch.frombuffer(bytearray(text), dtype=torch.uint8)
            .long()
            .unfold(0, page_bytes, page_bytes)
        )
        is_validation = torch.arange(len(pages)) % 10 == 9
        self.train = pages[~is_validation].flatten().unfold(0, CONTEXT_LENGTH + 1, 1)
        self.validation = (
            pages[is_validation].unfold(1, CONTEXT_LENGTH + 1, CONTEXT_LENGTH).flatten(0, 1)[:2048]
        )

    def iter_batches(self, seed: int, size: int = 16) -> Iterator[Tensor]:
        """Yield random batches of `size` training windows indefinitely."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            yield self.train[torch.randint(len(self.train), (size,), generator=generator)]

    @torch.no_grad()
    def compute_validation_loss(self, model: ByteTransformer) -> float:
        """Return the mean loss of `model` on the validation windows."""
        total = sum(
            model.compute_loss(batch).item() * len(batch) for batch in self.validation.split(128)
        )
        return total / len(self.validation)
