"""Seeded damage to one shard of a tarred set or a Shar."""

import random
import tarfile
from contextlib import contextmanager

KINDS = ("missing", "empty", "cut anywhere", "cut where a member ends", "zeroed at its end")


@contextmanager
def damaged(shard, kind, seed):
    """For the block, `shard` has lost part of its content, and not only the zeros that end every tar file."""
    whole, rng = shard.read_bytes(), random.Random(f"{shard.name} {kind} {seed}")
    starts, end, last_start = [0], len(whole), len(whole) - 5  # a gzip file ends with its length, whose top is zero
    if shard.suffix == ".tar":
        with tarfile.open(shard) as archive:
            members = archive.getmembers()
        starts, end = [each.offset for each in members], members[-1].offset_data + members[-1].size
        # Zeros among the samples of a last WAV file are silence, which is no damage that anyone could tell.
        last_start = members[-1].offset_data if members[-1].name.endswith(".wav") else end - 2
    if kind == "missing":
        shard.unlink()
    elif kind == "zeroed at its end":
        shard.write_bytes(whole[: rng.randint(0, last_start)].ljust(len(whole), b"\0"))
    else:
        kept = {"empty": 0, "cut anywhere": rng.randrange(end), "cut where a member ends": rng.choice(starts)}[kind]
        shard.write_bytes(whole[:kept])
    try:
        yield
    finally:
        shard.write_bytes(whole)
