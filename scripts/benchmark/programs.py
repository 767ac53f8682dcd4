"""The user's own Python, which every engine is given as it stands."""

import json
import zlib
from array import array
from itertools import pairwise

SESSION_GAP_SECONDS = 1800
RULE_COLUMNS = ["barcode", "source", "weight"]
RULES = [{"rule": n, "source": 7 * n, "max_weight": 9000 + 100 * n} for n in range(10)]


def words(line):
    for word in line.split():
        yield word, 1


def visits(line):
    second, user, _ = line.split(" ", 2)
    yield user, int(second)


def count_sessions(user, seconds):
    seconds = sorted(seconds)
    breaks = sum(later - earlier > SESSION_GAP_SECONDS for earlier, later in pairwise(seconds))
    yield user, len(seconds), breaks + 1


def mentions(line):
    number, text = line.split("\t")
    document = int(number)
    for word in set(text.split()):
        yield word, document


def posting_list(word, documents):
    postings = array("I", sorted(documents))
    yield word, len(postings), zlib.crc32(postings)


def baskets(line):
    order = json.loads(line)
    place, client = order["place"], order["client"]
    key = ((place["country"], place["city"]), (client["name"], tuple(client["version"])))
    yield key, {"tags": set(order["tags"]), "items": order["items"]}


def total_baskets(key, baskets):
    tags, cents = set(), 0
    for basket in baskets:
        tags |= basket["tags"]
        cents += sum(item["cents"] * item["count"] for item in basket["items"])
    yield repr(key), len(tags), cents


def violation(scan, rule):
    if scan["source"] == rule["source"] and scan["weight"] > rule["max_weight"]:
        return {"barcode": scan["barcode"], "rule": rule["rule"]}
    return None
