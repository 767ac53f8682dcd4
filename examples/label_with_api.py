"""Label each line through a rate-limited HTTP API: python label_with_api.py PROMPTS OUTPUT [PORT]

The API is a mock on this machine, which answers 429 above its limit. Run the script again with
another OUTPUT, and the checkpoint gives the labels without a call.
"""

import json
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp

import cmr

PORT = int(sys.argv[3]) if len(sys.argv) > 3 else 8429  # Another URL would void the checkpoint.
LIMIT_PER_SECOND = 100


@cmr.per_process
def client():
    return aiohttp.ClientSession(f"http://127.0.0.1:{PORT}", raise_for_status=True)


async def label(prompt):
    async with client().post("/label", json={"prompt": prompt}) as response:
        answer = await response.json()
    cmr.increment("dollars", answer["dollars"])
    return prompt, answer["label"]


def main(prompts, output):
    labelled = cmr.read_text(prompts).map(
        label,
        concurrency=20,  # In each slot.
        calls_per_second=0.9 * LIMIT_PER_SECOND,  # Over all workers together.
        retries=5,  # After a 429, no sooner than its Retry-After.
        timeout_seconds=30,
    )
    job = labelled.checkpoint("labels").write_jsonl(output)
    print(f"Spent ${job.counters.get('dollars', 0):.2f}.")


class MockApi(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", PORT), MockHandler)
        self.calls, self.refused, self.lock = Counter(), 0, threading.Lock()

    def admits(self):
        with self.lock:
            self.calls[second := int(time.monotonic())] += 1
            self.refused += (too_many := self.calls[second] > LIMIT_PER_SECOND)
        return not too_many


class MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        if not self.server.admits():
            self.send_response(429)
            self.send_header("Retry-After", "1")
            self.end_headers()
            return
        time.sleep(0.1)  # The model thinks.
        answer = {"label": "question" if prompt.endswith("?") else "statement", "dollars": 0.002}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    api = MockApi()
    threading.Thread(target=api.serve_forever, daemon=True).start()
    main(*sys.argv[1:3])
    print(f"The API had {api.calls.total():,} calls, and refused {api.refused:,}.")
