"""Unchanged Hugging Face models, from small configs."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf

import fuser
from benchmarks.architectures import ARCHITECTURES, WORDS, small_model

pytestmark = pytest.mark.usefixtures("fresh")
SEARCHES = {"greedy": {}, "sampled": {"do_sample": True}, "beams": {"num_beams": 3}}
REQUESTS = ((1, 7), (1, 19), (3, 11), (2, 30), (4, 5), (1, 2))


def generated(model, ids, **options):
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    torch.manual_seed(1)
    return model.generate(ids, attention_mask=mask, min_new_tokens=4, max_new_tokens=4, **options)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_tokens_in_four_traces(cache, traces):
    model = small_model("llama")
    calls = [
        (torch.randint(3, WORDS, size), {"cache_implementation": cache, **search})
        for size in REQUESTS
        for search in SEARCHES.values()
    ]
    expected = [generated(model, ids, **options) for ids, options in calls]
    model.forward = fuser.jit(model.forward)
    for (ids, options), tokens in zip(calls, expected):
        assert generated(model, ids, **options).equal(tokens)
    assert traces() <= 4


@pytest.mark.parametrize("name", ["bert", "t5", "mixtral", "resnet"])
def test_a_model_gives_its_own_output_class_and_only_experts_need_aten(name):
    model = small_model(name)
    fast = fuser.jit(model)
    for size in ((2, 12), (3, 9)):
        inputs = ARCHITECTURES[name].inputs(model.config, *size)
        with torch.no_grad():
            ours, eager = fast(**inputs), model(**inputs)
        assert type(ours) is type(eager)
        torch.testing.assert_close(ours[0], eager[0])
    assert bool(fuser.stats().fallback_ops) == (name == "mixtral")  # which sorts its tokens


def test_the_chat_example_answers_as_eager_does(tmp_path, monkeypatch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(WORDS - 5))]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = hf.BertTokenizer(vocabulary, model_input_names=["input_ids", "attention_mask"])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    for part in (tokenizer, small_model("llama")):
        part.save_pretrained(tmp_path)
    chat = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "chat.py"))["chat"]
    ours = chat(["w1 w2", "w3"], tmp_path, 5)
    assert fuser.stats().concretizations
    monkeypatch.setattr(fuser, "jit", lambda forward: forward)
    assert ours == chat(["w1 w2", "w3"], tmp_path, 5)
    assert all(message["content"] for message in ours)
