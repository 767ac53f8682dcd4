"""Embed each line with all-MiniLM-L6-v2: python embeddings.py TEXTS OUTPUT [MODEL]

First: pip install onnxruntime 'tokenizers>=1' huggingface_hub numpy

MODEL is a repository on the Hugging Face hub, or a folder that every worker has. It holds
`tokenizer.json` and `onnx/model.onnx`. The output is Parquet, with `text` and a unit `vector`.
"""

import os
import sys

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import cmr

MODEL = sys.argv[3] if len(sys.argv) > 3 else "Xenova/all-MiniLM-L6-v2"


def model_file(name):
    return os.path.join(MODEL, name) if os.path.isdir(MODEL) else hf_hub_download(MODEL, name)


@cmr.per_process
def model():
    tokenizer = Tokenizer.from_file(model_file("tokenizer.json"))
    tokenizer.truncation = Truncation(max_length=256)
    tokenizer.padding = Padding()  # To the batch's longest text.
    options = onnxruntime.SessionOptions()
    # This library would take every core. The variable holds the slot's share.
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 1))
    return tokenizer.compile(), onnxruntime.InferenceSession(model_file("onnx/model.onnx"), options)


def embed(texts):
    tokenizer, session = model()
    encoded = tokenizer.encode_batch(texts)
    ids = np.array([text.ids for text in encoded], np.int64)
    mask = np.array([text.attention_mask for text in encoded], np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    tokens = session.run(None, inputs)[0]
    vectors = (tokens * mask[:, :, None]).sum(axis=1)  # Padding does not count.
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cmr.increment("texts", len(texts))
    for text, vector in zip(texts, vectors, strict=True):
        yield {"text": text, "vector": vector.tolist()}


# A worker runs only as many of these tasks at once as fit in its memory.
embedded = cmr.read_text(sys.argv[1]).map_batches(embed, batch_size=32, memory_bytes="1GB")
job = embedded.write_parquet(sys.argv[2])
print(f"Embedded {job.counters.get('texts', 0):,} texts.")
