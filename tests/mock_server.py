"""An OpenAI-compatible server on loopback, whose answers a test scripts."""

import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tiny import comments

from convokit_corpus import clean

REAL = set(map(clean, comments()))


def completion(content, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": content}}
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    return 200, {"choices": [choice | {"finish_reason": finish_reason}], "usage": usage}, {}


def candidates(prompt):
    return [
        json.loads(text)
        for text in re.findall(r"^(?:Reply [AB]|Candidate ?\d*): (.*)$", prompt, re.M)
    ]


def knowing_judge(prompt):
    """It knows the sample's real comments, and has arbitrary but steady views of other text."""
    merits = [
        1 if text in REAL else zlib.crc32(text.encode()) % 50 / 100 for text in candidates(prompt)
    ]
    if "Rating: N" in prompt:
        return completion(f"I weighed 3 things.\nRating: {4 + 3 * (merits[1] - merits[0]):.2f}")
    if "conversation, person" in prompt:
        return completion("Scores: 0.2, 0.6")
    return completion(f"Scores: {', '.join(map(str, merits))}" if merits else "I want to help.")


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.answer = knowing_judge  # prompt -> (status, body, headers)
        self.files = {}  # path -> (bytes, the length to claim)
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def send(self, status, content, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"key": self.headers["Authorization"]})
        status, answer, headers = self.server.answer(body["messages"][-1]["content"])
        self.send(
            status, json.dumps(answer).encode(), {"Content-Type": "application/json"} | headers
        )

    def do_GET(self):
        self.server.requests.append(self.path)
        content, length = self.server.files.get(self.path, (b"", 0))
        self.send(200 if content else 404, content, {"Content-Length": length})

    def log_message(self, *_):
        pass
