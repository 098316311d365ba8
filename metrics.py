"""Measures that need no large judge, and their intervals.

Every measure gives one number for each row (NaN where it has none), so that one bootstrap over
users serves them all, and systems can be compared row by row.
"""

import math
import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from features import Groups, Reader, copied_share, style_features
from files import Row
from fitted_judge import fit_head
from parallel import progress
from prompt import own_turns, show_history
from reward import word_overlap, word_runs, words

FOLDS = 10
RESAMPLES = 2000
HASHED = 1024  # buckets of character n-grams


def interval(values: Sequence[float], users: Sequence[str]) -> list[float] | None:
    """The mean and its 95% interval. A user's rows are alike, so users are what is resampled."""
    numbers = np.asarray(values, dtype=float)
    known = ~np.isnan(numbers)
    if not known.any():
        return None
    _, owner = np.unique(np.asarray(users)[known], return_inverse=True)
    sums, counts = np.bincount(owner, numbers[known]), np.bincount(owner)
    draws = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    means = sums[draws].sum(axis=1) / counts[draws].sum(axis=1)
    return [float(x) for x in (numbers[known].mean(), *np.percentile(means, [2.5, 97.5]))]


def detect(gaps: Tensor, wide: int, users: Sequence[str], usable: Sequence[bool]) -> list[float]:
    """1 where a freshly fitted head picks the real reply, never having seen that row's user.

    A row with no reply at all counts as detected.
    """
    fold_of = {user: index % FOLDS for index, user in enumerate(dict.fromkeys(users))}
    folds, fitted_on = torch.tensor([fold_of[user] for user in users]), torch.tensor(usable)
    hits = torch.full((len(users),), math.nan)
    for fold in folds.unique():
        if (train := (folds != fold) & fitted_on).any():
            margins = gaps[folds == fold] @ fit_head(gaps[train], wide)
            hits[folds == fold] = (margins.sign() + 1) / 2
    return hits.where(fitted_on, 1.0).tolist()


def surface_features(rows: Sequence[Row], replies: Sequence[str]) -> Tensor:
    """Hashed runs of one to three characters, then the counted habits. No model is involved."""
    counts = np.zeros((len(replies), HASHED), dtype=np.float32)
    for row, reply in zip(counts, replies, strict=True):
        text = f"\2{reply}\3"
        grams = (text[i : i + n] for n in (1, 2, 3) for i in range(len(text) - n + 1))
        np.add.at(row, [zlib.crc32(gram.encode()) % HASHED for gram in grams], 1)
    shares = torch.nn.functional.normalize(torch.from_numpy(counts).sqrt())
    return torch.cat([shares, style_features(rows, [[reply] for reply in replies])], dim=1)


def read_replies(reader: Reader, rows: Sequence[Row], groups: Groups) -> dict[str, Tensor]:
    """The detector's features (rows, systems, F), and two gains in log-probability per token:
    from the context, and from this user's history over the next user's."""
    budget = reader.cfg.history_chars
    histories = {row["user_id"]: show_history([own_turns(row["history"])], budget) for row in rows}
    users = list(histories)
    stranger = dict(zip(users, users[1:] + users[:1], strict=True))
    tables, gains = [], []
    for start in progress(range(0, len(rows), 32), "reading replies", leave=False):
        some, replies = rows[start : start + 32], groups[start : start + 32]
        tables.append(torch.cat(reader.features(some, replies), dim=1))
        own = reader.read([histories[row["user_id"]] for row in some], replies)
        other = reader.read([histories[stranger[row["user_id"]]] for row in some], replies)
        gains += [(a.logprobs - b.logprobs).mean().item() for a, b in zip(own, other, strict=True)]
    table = torch.cat(tables).unflatten(0, (len(rows), -1))
    return {
        "features": table,
        "context_gain": table[..., reader.model.shape.channels],
        "user_gain": torch.tensor(gains).view(len(rows), -1),
    }


def text_measures(rows: Sequence[Row], replies: Sequence[str]) -> dict[str, list[float]]:
    lengths = [len(words(reply)) for reply in replies]
    mean_length = sum(lengths) / len(lengths)
    bigrams = [word_runs(reply, 2) for reply in replies]
    uses = Counter(bigram for found in bigrams for bigram in found)
    openers = [tuple(words(reply)[:2]) for reply in replies]
    commonest = Counter(openers).most_common(1)[0][0]
    histories = [" ".join(t["text"] for turns in row["history"] for t in turns) for row in rows]
    contexts = [" ".join(turn["text"] for turn in row["context"]) for row in rows]
    return {
        "overlap": [word_overlap(y, row["reply"]) for y, row in zip(replies, rows, strict=True)],
        "words": [float(length) for length in lengths],
        "words_spread": [abs(length - mean_length) for length in lengths],
        # A bigram used k times in all is 1/k of a distinct one.
        "diversity": [
            sum(1 / uses[b] for b in found) / len(found) if found else math.nan for found in bigrams
        ],
        "top_opener": [float(opener == commonest) for opener in openers],
        "copied_history": [copied_share(y, h, 5) for y, h in zip(replies, histories, strict=True)],
        "copied_context": [copied_share(y, x, 5) for y, x in zip(replies, contexts, strict=True)],
    }
