"""WebDataset's tar shards, in and out: python tar_shards.py SHARDS/ OUTPUT/

A sample is a run of members whose names agree up to their first dot, such as `cats/07.jpg` and
`cats/07.cls`. As a record it is `{"__key__": "cats/07", "jpg": b"...", "cls": b"..."}`.
The folders must be ones that every worker can reach.
"""

import io
import json
import os
import sys
import tarfile
from itertools import groupby
from pathlib import Path, PurePosixPath

import cmr


def key_and_field(member):
    path = PurePosixPath(member.name)
    stem, _, field = path.name.partition(".")
    return str(path.parent / stem), field


class TarSource(cmr.Source):
    def __init__(self, folder):
        self.shards = sorted(Path(folder).resolve().glob("*.tar"))
        if not self.shards:
            raise FileNotFoundError(f"{folder} holds no .tar files.")

    def splits(self, columns, predicate, limit):
        return self.shards

    def read(self, split):
        with tarfile.open(split) as shard:
            # macOS adds a hidden member beside each file.
            files = (m for m in shard if m.isfile() and not Path(m.name).name.startswith("."))
            for key, members in groupby(files, lambda member: key_and_field(member)[0]):
                fields = {key_and_field(m)[1]: shard.extractfile(m).read() for m in members}
                yield {"__key__": key, **fields}

    def version(self):
        return [(shard.name, shard.stat().st_mtime_ns) for shard in self.shards]

    def size_bytes(self):
        return sum(shard.stat().st_size for shard in self.shards)


class TarSink(cmr.Sink):
    """One shard for each task. They are whole once `shards.json` lists them."""

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        if any(self.folder.glob("*.tar")):
            raise FileExistsError(f"{folder} holds shards already.")

    def write(self, batches, attempt):
        draft = self.folder / f".{attempt}.draft"
        self.folder.mkdir(parents=True, exist_ok=True)
        with tarfile.open(draft, "w") as shard:
            for sample in (sample for batch in batches for sample in batch):
                for field, data in sample.items():
                    if field != "__key__":
                        member = tarfile.TarInfo(f"{sample['__key__']}.{field}")
                        member.size = len(data)
                        shard.addfile(member, io.BytesIO(data))
            return [draft] if shard.members else []

    def commit(self, files, job):
        self.folder.mkdir(parents=True, exist_ok=True)
        names = [f"shard-{number:06}.tar" for number in range(len(files))]
        for draft, name in zip(files, names, strict=True):
            try:
                os.replace(draft, self.folder / name)
            except FileNotFoundError:
                (self.folder / name).stat()  # An earlier try of this commit must have moved it.
        listing = self.folder / f".{os.urandom(8).hex()}.listing"
        listing.write_text(json.dumps({"job": job, "shards": names}))
        os.replace(listing, self.folder / "shards.json")
        for loser in self.folder.glob(".*.draft"):
            loser.unlink(missing_ok=True)


if __name__ == "__main__":
    labelled = cmr.read(TarSource(sys.argv[1])).filter(lambda sample: "cls" in sample)
    job = labelled.write(TarSink(sys.argv[2]))
    print(f"{job.metrics['output_records']:,} of {job.metrics['input_records']:,} have a label.")
