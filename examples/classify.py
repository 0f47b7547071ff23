"""Sorts the lines of standard input under some labels.

    echo "I was charged twice." | python examples/classify.py "Which team should handle this?" billing shipping other

Needs a running server.
"""

import argparse
import json
import os
import sys
import urllib.error
import urllib.request

TEXTS_A_REQUEST = 64

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("question")
parser.add_argument("labels", nargs="+")
parser.add_argument("--url", default="http://127.0.0.1:7860")
arguments = parser.parse_args()

texts = [text for line in sys.stdin if (text := line.strip())]
headers = {"Authorization": f"Bearer {os.environ.get('LFM2_API_KEY', 'none')}"}
for first in range(0, len(texts), TEXTS_A_REQUEST):
    some = texts[first : first + TEXTS_A_REQUEST]
    body = json.dumps({"question": arguments.question, "labels": arguments.labels, "texts": some}).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{arguments.url}/api/classify", body, headers)) as response:
            results = json.load(response)["results"]
    except urllib.error.HTTPError as error:
        sys.exit(json.load(error)["error"])
    for text, result in zip(some, results, strict=True):
        print(f"{result['label']}\t{result['scores'][result['label']]:.3f}\t{text}")
