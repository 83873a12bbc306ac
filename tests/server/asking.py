"""Asks the `_tab/` routes, as static/api.js does."""

import json
import struct

import numpy as np

from tests.serving import eventually


def unpack(body):
    (length,) = struct.unpack_from("<I", body)
    answers = json.loads(body[4 : 4 + length])
    for answer in answers:
        for name, at in answer.get("columns", {}).items():
            if isinstance(at, dict):
                start = 4 + length + at["offset"]
                answer["columns"][name] = np.frombuffer(body, f"<f{at['bytes']}", at["length"], start)
    return answers


def ask(board, route, **question):
    return unpack(board.fetch(f"data/plugin/layerview/_tab/{route}", q=json.dumps([question])))[0]


def wait_until_loaded(board, last_steps):
    for name, last in last_steps.items():
        eventually(lambda n=name, s=last: ask(board, "progress", run=n).get("meta", {}).get("last") == s)
