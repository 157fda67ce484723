"""Run by a Python that has llama-cpp-python: gives llama.cpp's ids and logits for a GGUF file.

It reads {"path", "texts", "ids", "output"} from stdin, saves the logits of `ids` as `output`, and
prints the texts' ids and the ids that end an answer.
"""

import json
import sys

import llama_cpp as api
import numpy as np

task = json.load(sys.stdin)
api.llama_backend_init()
options = api.llama_model_default_params()
options.vocab_only = not task["ids"]
model = api.llama_model_load_from_file(task["path"].encode(), options)
if not model:
    sys.exit("llama.cpp can't load the file")
vocabulary = api.llama_model_get_vocab(model)
size = api.llama_vocab_n_tokens(vocabulary)


def encode(text):
    room = (api.llama_token * (3 * len(text) + 16))()
    return room[: api.llama_tokenize(vocabulary, text, len(text), room, len(room), True, True)]


if ids := task["ids"]:
    settings = api.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 512, 1, 1
    context = api.llama_init_from_model(model, settings)
    batch = api.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for at, id in enumerate(ids):
        batch.token[at], batch.pos[at], batch.logits[at] = id, at, True
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
    if api.llama_decode(context, batch):
        sys.exit("llama.cpp failed to decode")
    np.save(task["output"], np.ctypeslib.as_array(api.llama_get_logits(context), (len(ids), size)))

ends = [id for id in range(size) if api.llama_vocab_is_eog(vocabulary, id)]
print(json.dumps({"ids": [encode(text.encode()) for text in task["texts"]], "ends": ends}))
