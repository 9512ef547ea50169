"""A chat loop, with one line that compiles the model.

python examples/chat.py    # downloads 270 MB; end it with Ctrl-D
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import fuser


def chat(questions, name="HuggingFaceTB/SmolLM2-135M-Instruct", longest_answer=200):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name),
    )
    model.forward = fuser.jit(model.forward)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question.strip()})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=longest_answer, streamer=streamer)
        answer = tokens[0, prompt["input_ids"].shape[1] :]
        text = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})
    return messages


if __name__ == "__main__":
    print("Ask something, and press Enter.")
    chat(sys.stdin)
