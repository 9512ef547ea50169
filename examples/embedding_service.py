"""An embedding service that starts in well under a second, and never imports `transformers`.

python examples/embedding_service.py build service/    # once; needs `transformers`
python examples/embedding_service.py serve service/    # needs `tokenizers`
curl localhost:8000 -d '["a first sentence", "another"]'
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import torch

import fuser

MAX_BATCH, MAX_TOKENS = 16, 256


def build(folder, name="sentence-transformers/all-MiniLM-L6-v2"):
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(name).eval()

    def embed(ids, mask):
        states = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    ids = fuser.TensorSpec([fuser.Range(1, MAX_BATCH), fuser.Range(1, MAX_TOKENS)], torch.int64)
    fuser.export(fuser.jit(embed), folder / "embed.fuser", ids, ids)


def server(folder, port=8000):
    from tokenizers import Tokenizer

    embed = fuser.load(folder / "embed.fuser")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                encoded = tokenizer.encode_batch(texts)
            except (TypeError, ValueError):
                return self.send_error(400, "The body must be a JSON list of strings")
            vectors = []
            for start in range(0, len(encoded), MAX_BATCH):
                batch = encoded[start : start + MAX_BATCH]
                ids = torch.tensor([text.ids for text in batch])
                mask = torch.tensor([text.attention_mask for text in batch])
                with fuser.no_recompiles():
                    vectors += embed(ids, mask).tolist()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(vectors).encode())

    return HTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["build", "serve"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    if options.command == "build":
        build(options.folder)
    else:
        server(options.folder).serve_forever()
