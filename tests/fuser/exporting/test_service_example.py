import http.client
import json
import runpy
import threading
from pathlib import Path

import torch
from torch.testing import assert_close

import fuser

EXAMPLE = Path(__file__).parents[3] / "examples" / "embedding_service.py"


def test_the_embedding_service_answers_as_eager_does(tmp_path, library_matmul):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green"]
    tokenizer = BertTokenizer({word: number for number, word in enumerate(words)})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)).eval()
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "model")
    example = runpy.run_path(str(EXAMPLE))
    example["build"](tmp_path / "service", tmp_path / "model")
    fuser.reset()

    texts = ["red", "green red red"]
    with example["server"](tmp_path / "service", port=0) as server:
        threading.Thread(target=server.handle_request).start()
        client = http.client.HTTPConnection(*server.server_address)
        client.request("POST", "/", json.dumps(texts))
        vectors = torch.tensor(json.load(client.getresponse()))
    sums = [model(**tokenizer(text, return_tensors="pt"))[0].sum(1) for text in texts]
    assert_close(vectors, torch.nn.functional.normalize(torch.cat(sums)))
