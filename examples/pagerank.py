"""PageRank as one job of many rounds: python pagerank.py LINKS [ROUNDS]

Each line of LINKS is a page and then the pages that it links to, separated by spaces.
"""

import sys

import cmr

DAMPING = 0.85


def parse(line):
    if line.strip():
        page, *links = line.split()
        yield page, links
        for link in links:
            yield link, []


def first_rank(page, lists):
    yield page, 1.0, [link for links in lists for link in links]


def spread(node):
    page, rank, links = node
    yield page, links
    for link in links:
        yield link, rank / len(links)


def gather(page, values):
    received, links = 0.0, []
    for value in values:
        if isinstance(value, list):
            links = value
        else:
            received += value
    yield page, 1 - DAMPING + DAMPING * received, links


nodes = cmr.read_text(sys.argv[1]).map_reduce(parse, first_rank)
for _ in range(int(sys.argv[2]) if len(sys.argv) > 2 else 20):
    nodes = nodes.map_reduce(spread, gather)

for page, rank, _ in sorted(nodes.collect(), key=lambda node: (-node[1], node[0]))[:10]:
    print(f"{rank:.6f} {page}")
