"""Text for pre-training: filter it, drop exact and near copies, shuffle it and split it.

cmr run examples/pretraining.py DOCUMENTS OUTPUT

DOCUMENTS is JSON Lines with a field `text`. It writes OUTPUT/train and OUTPUT/validation.
"""

import sys

import polars as pl

import gridbatch_ops as gb

FEWEST_WORDS, SHINGLE_WORDS = 20, 5
BANDS, HASHES_IN_A_BAND = 14, 8  # Documents that share 72% of their shingles meet 65% of the time.
ONE_IN = 20
SEED = 7

text, words, document = pl.col("text"), pl.col("words"), pl.col("document")


def worth_keeping(documents):
    letters = text.str.count_matches(r"\p{L}") / text.str.len_chars()
    documents = documents.with_columns(words=text.str.to_lowercase().str.extract_all(r"\w+"))
    return documents.filter(words.list.len() >= FEWEST_WORDS, letters > 0.6)


def without_copies(documents):
    """Case, spacing and punctuation make no document new."""
    return documents.unique(words.list.join(" "), keep="first")


def without_near_copies(documents):
    """MinHash. A document goes if it agrees with an earlier one on every hash of some band."""
    runs = pl.concat_str([pl.element().shift(n) for n in range(SHINGLE_WORDS)], separator=" ")
    shingles = documents.select(document, words.list.eval(runs.drop_nulls().hash()))

    def band(number):
        seeds = range(number * HASHES_IN_A_BAND, (number + 1) * HASHES_IN_A_BAND)
        least = {str(seed): words.list.eval(pl.element().hash(seed)).list.min() for seed in seeds}
        return pl.struct(**least).hash()

    bands = shingles.select(document, band=pl.concat_list(map(band, range(BANDS)))).explode("band")
    later = bands.filter(document > document.min().over("band"))
    return documents.join(later, on="document", how="anti", together=False)


source, output = sys.argv[1:]
corpus = (
    gb.read_jsonl(source, schema={"text": pl.String})
    .select(text)
    .with_columns(document=pl.int_range(pl.len()))
    .pipe(worth_keeping)
    .pipe(without_copies)
    .pipe(without_near_copies)
    .select(text)
    .shuffle(SEED)
)
held_out = pl.int_range(pl.len()) % ONE_IN == 0
parts = {"train": corpus.filter(~held_out), "validation": corpus.filter(held_out)}
gb.write_parquet({f"{output}/{name}": part for name, part in parts.items()})
