"""For each word, the files that hold it: python inverted_index.py INPUT OUTPUT"""

import os
import re
import sys

import cmr


def occurrences(line):
    name = os.path.basename(cmr.current_file())
    for word in re.findall(r"\w+", line.lower()):
        yield word, name


def postings(word, names):
    yield word, sorted(set(names))


cmr.read_text(sys.argv[1]).map_reduce(occurrences, postings).write_jsonl(sys.argv[2])
