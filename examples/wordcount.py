"""Count words, and print the totals: python wordcount.py INPUT [OUTPUT]"""

import sys

import cmr


def words(line):
    for word in line.split():
        yield word, 1


counts = cmr.read_text(sys.argv[1]).map_reduce(words, combiner=sum)

if len(sys.argv) > 2:
    counts.write_jsonl(sys.argv[2])
else:
    totals = dict(counts.collect())
    print(f"{sum(totals.values()):,} words, {len(totals):,} distinct")
    for word in sorted(totals, key=totals.get, reverse=True)[:10]:
        print(f"{totals[word]:>10,} {word}")
