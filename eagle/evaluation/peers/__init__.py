"""Run other inference engines, which we call peers, to compare their speed with ours.

`hf_generate.py` runs transformers in this process. `llama_server.py` runs llama.cpp from the user's
checkout, with llama.cpp's own converter and server. `llama_tuning.py` finds that server's fastest
settings.
"""
