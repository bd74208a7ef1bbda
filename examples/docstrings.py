"""Projects the TF-IDF matrix of the standard library's docstrings, and compares neighbours."""

import ast
import sysconfig
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor
from torch.nn.functional import normalize

import sjlt

NEIGHBOURS, QUERIES, SHORTEST = 10, 1000, 12
SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests"}


def docstrings() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    for path in root.rglob("*.py"):
        if SKIPPED_FOLDERS.isdisjoint(path.relative_to(root).parts):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                    yield ast.get_docstring(node) or ""


def nearest(similarities: Tensor, queries: Tensor) -> Tensor:
    return similarities.scatter(1, queries[:, None], -2).topk(NEIGHBOURS).indices


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    texts = sorted({text for text in docstrings() if len(text.split()) >= SHORTEST})
    tfidf = TfidfVectorizer(ngram_range=(1, 2), stop_words="english").fit_transform(texts)
    parts = tfidf.indptr, tfidf.indices, tfidf.data
    x = torch.sparse_csr_tensor(*parts, tfidf.shape, dtype=torch.float32, device=device)
    print(f"{len(texts):,} docstrings, {x.shape[1]:,} terms, {tfidf.nnz:,} entries, on {device}.\n")

    queries = torch.randperm(len(texts))[:QUERIES]
    true = nearest(torch.tensor((tfidf[queries.numpy()] @ tfidf.T).toarray()), queries)
    print(f"     k  c      time   nearest is the same   {NEIGHBOURS} nearest kept")
    for k, c in [(256, 4), (1024, 1), (1024, 4), (4096, 1), (4096, 4), (16_384, 4)]:
        sjlt.project(x, k, c, seed=0)
        began = time.perf_counter()
        y = sjlt.project(x, k, c, seed=0)
        y[0, 0].item()  # waits for a GPU
        elapsed = time.perf_counter() - began
        units = normalize(y)
        found = nearest((units[queries] @ units.T).cpu(), queries)
        first = (found[:, 0] == true[:, 0]).float().mean()
        kept = (found[:, :, None] == true[:, None]).any(2).float().mean()
        print(f"{k:6} {c:2} {1e3 * elapsed:6.1f} ms {first:21.0%} {kept:17.0%}")


if __name__ == "__main__":
    main()
