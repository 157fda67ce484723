"""llama.cpp's GGUF files, presented as the Hugging Face folders that they were converted from.

`header.py` reads what a file says. `settings.py` and `vocabulary.py` turn that into a folder's
small files, and `checkpoint.py` gives its tensors as floats, with their original names and order.
An architecture's `Dialect` holds what is particular to it.
"""
