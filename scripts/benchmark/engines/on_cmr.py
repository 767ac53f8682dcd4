"""Cloud MapReduce, through the public API with default settings."""

from contextlib import nullcontext

import cmr
from scripts.benchmark import programs

started = nullcontext


def tiny(data, out):
    return cmr.read_text(f"{data}/note").map_reduce(programs.words, combiner=sum).collect()


def wordcount(data, out):
    return cmr.read_text(f"{data}/words").map_reduce(programs.words, combiner=sum).collect()


def sessions(data, out):
    logs = cmr.read_text(f"{data}/logs")
    return logs.map_reduce(programs.visits, programs.count_sessions).collect()


def inverted(data, out):
    documents = cmr.read_text(f"{data}/documents")
    return documents.map_reduce(programs.mentions, programs.posting_list).collect()


def nested(data, out):
    baskets = cmr.read_text(f"{data}/baskets")
    return baskets.map_reduce(programs.baskets, programs.total_baskets).collect()
