"""The EAGLE heads, which draft with a small decoder that runs on the target's features.

`base.py` has the training pass and the drafting that these heads share. `unroll.py` has the
attention of that training pass. `eagle1.py` is the head of EAGLE-1 and EAGLE-2, which differ only
in their trees. `eagle3.py` is the head of EAGLE-3, and `peagle.py` lets it draft its levels in
parallel. `config.py` reads and writes the keys of config.json that all these heads have.
"""
